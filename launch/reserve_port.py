"""Runs a command with MASTER_PORT set to a port that no other job can be given, for launchers that must be told one."""

import os
import socket
import sys

# Held but not listening: the job's store, which also sets SO_REUSEADDR, can still listen on it.
held = socket.socket()
held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
held.bind(("", 0))
held.set_inheritable(True)
os.execvpe(sys.argv[1], sys.argv[1:], os.environ | {"MASTER_PORT": str(held.getsockname()[1])})
