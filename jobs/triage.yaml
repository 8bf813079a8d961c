# A prompt task. Name the model as you run it:
#   batchrun run jobs/triage.yaml --model ollama/qwen3
input:
  path: ../sample_data/tickets.csv
  key: ticket_id
  skip_if: not text
task:
  system: You sort the support messages of a small online shop.
  prompt: |
    Which team should answer this message, and is it urgent?

    {{ text }}
  output:
    team: [billing, technical, shipping, other]
    urgent: boolean
  timeout: 2m
fallback:
  - cached: 7d
stop: {failure_rate: 0.25}
