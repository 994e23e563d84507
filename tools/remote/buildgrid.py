"""BuildGrid on loopback: a cache and, given a database, a scheduler."""

import json
from pathlib import Path

from toolchains.packages import cache, pypi
from tools.remote.processes import Servers

# Values are written as JSON, which YAML reads as the same text whatever is in it.
_CACHE = """\
server:
  - !channel {{address: {address}, insecure-mode: true}}
grpc-server-options: {{grpc.so_reuseport: 0}}
authorization: {{method: none}}
monitoring: {{enabled: false}}
thread-pool-size: 100
storages:
  - !disk-storage &files {{path: {files}}}
caches:
  - !lru-action-cache &actions
    storage: *files
    max-cached-refs: 1000000
    allow-updates: true
    cache-failed-actions: false
"""
_SCHEDULER = """\
connections:
  - !sql-connection &database {{connection-string: {database}}}
schedulers:
  - !sql-scheduler &scheduler
    sql: *database
    storage: *files
    action-cache: *actions
    poll-interval: 0.1
    assigners:
      - !priority-age-assigner {{count: 1, interval: 0.1}}
"""
_SERVICES = """\
instances:
  - name: ""
    services:
      - !action-cache {cache: *actions}
      - !cas {storage: *files}
      - !bytestream {storage: *files}
"""
_EXECUTION = "      - !execution {scheduler: *scheduler}\n"


def start(servers: Servers, directory: Path, port: int, database: str | None) -> None:
    program = pypi.cache_server_environment() / "bin" / "bgd"
    text = _CACHE.format(
        address=json.dumps(f"127.0.0.1:{port}"),
        files=json.dumps(str(directory / "files"), ensure_ascii=False),
    )
    if database is None:
        text += _SERVICES
    else:
        cache.run([program, "migrate", "apply", database])
        text += _SCHEDULER.format(database=json.dumps(database)) + _SERVICES + _EXECUTION
    configuration = directory / "buildgrid.yml"
    configuration.write_text(text, "utf-8")
    servers.start("buildgrid", [program, "server", "start", configuration], listens_at=port)
