# A command task: check each order's barcode. Its stdout is the output, and any exit but 0 is a failure.
input:
  path: ../sample_data/orders.csv
  key: order_id
task:
  command: [awk, -f, ean13.awk, "{{ barcode }}"]
  timeout: 10s
