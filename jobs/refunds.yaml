# The support agent again, but each refund waits for your word:
#   batchrun run jobs/refunds.yaml --model ollama/qwen3
#   batchrun failures refunds
#   batchrun approve T-101 refunds
#   batchrun deny T-104 refunds --reason 'Offer to send a new one'
#   batchrun resume refunds
input: {path: ../sample_data/tickets.csv, key: ticket_id, skip_if: not text}
task:
  system: You answer customers of a small shop. Look an order up before you speak of it.
  prompt: "{{ text }}"
  tools:
    - {python: shop.py:find_order, idempotent: true}
    - {python: shop.py:refund, idempotent: false, confirm: shop.py:was_refunded, approve: true}
  output: {reply: string, needs_a_person: boolean}
  max_steps: 8
