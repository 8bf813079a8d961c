# An agent with two tools. Name the model as you run it:
#   batchrun run jobs/support.yaml --model ollama/qwen3
input: {path: ../sample_data/tickets.csv, key: ticket_id, skip_if: not text}
task:
  system: You answer customers of a small shop. Look an order up before you speak of it.
  prompt: "{{ text }}"
  tools:
    - {python: shop.py:find_order, idempotent: true}
    - {python: shop.py:refund, idempotent: false, confirm: shop.py:was_refunded}
  output: {reply: string, needs_a_person: boolean}
  max_steps: 8
