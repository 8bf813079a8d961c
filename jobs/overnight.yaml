# A coding CLI on a subscription. At its usage limit the job waits for the reset, and no row fails.
input:
  path: ../sample_data/tickets.csv
  key: ticket_id
  skip_if: not text
task:
  command: [claude, -p, "Draft a short reply to this support message: {{ text }}"]
errors:
  - {when: CommandFailed, matches: "usage limit|limit reached|hit your limit", then: pause, wait: 15m}
limits: {concurrency: 2, max_runtime: 10h}
