# Three steps, each with its own policy. Name the model as you run it:
#   batchrun run jobs/replies.yaml --model ollama/qwen3
input: {path: ../sample_data/tickets.csv, key: ticket_id, skip_if: not text}
task:
  steps:
    - name: order
      python: replies.py:named_order
      optional: true
    - name: tone
      prompt: "How does this customer feel? {{ text }}"
      output: {mood: [calm, worried, angry]}
      fallback:
        - value: {mood: calm}
    - name: reply
      prompt: |
        Write two sentences to a customer who is {{ steps.tone.mood }}.
        Message: {{ text }}
        Order: {{ steps.order or "unknown" }}
      retry: {attempts: 5}
