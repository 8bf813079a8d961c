# A coding agent over modules. Each gets a clone of this repository, and ends as a patch that has passed the check.
input:
  path: "*.py"
task:
  workspace: git
  command:
    - sh
    - -c
    - claude --permission-mode acceptEdits -p "Add the missing docstrings to {{ path }}. $BATCHRUN_LAST_ERROR"
  check: ruff check --select D1 {{ path }}
  timeout: 5m
errors:
  - {when: CommandFailed, matches: usage limit, then: pause, wait: 15m}
limits:
  concurrency: 4
