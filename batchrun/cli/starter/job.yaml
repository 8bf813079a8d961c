input:
  path: tickets.csv          # made-up rows; put your own CSV, TSV or JSONL here
  key: id
  skip_if: not text

task:
  python: tasks.py:triage
  # Or ask a model:
  #   prompt: "Which team should take this ticket? {{ text }}"
  #   model: ollama/qwen3    # provider/model; hosted ones read their usual key variable
  # Or run a command, which gets the row as JSON on stdin:
  #   command: [./triage.sh, "{{ text }}"]
  output:
    team: [billing, technical, other]
    urgent: boolean

# These are the defaults.
retry: {attempts: 3}
stop: {failure_rate: 0.5}
limits: {concurrency: auto}
