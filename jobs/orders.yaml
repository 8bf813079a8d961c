# A Python task: turn order lines into totals in euros. It needs no key and no network.
input:
  path: ../sample_data/orders.csv
  key: order_id
  skip_if: status == 'cancelled'
task:
  python: orders.py:price
  output: {product: string, quantity: integer, total_eur: number, week: integer}
fallback:
  - python: orders.py:free_text
