"""The `warmroute` command as a child process."""

import asyncio
import os
import re
import sys
from contextlib import asynccontextmanager, suppress

COMMAND = (sys.executable, "-m", "warmroute")
ANY_PORTS = ("--port", "0", "--admin-port", "0")


@asynccontextmanager
async def started(*arguments, command=COMMAND, env=None, cwd=None):
    process = await asyncio.create_subprocess_exec(
        *command,
        *map(str, arguments),
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        env=os.environ | (env or {}),
        cwd=cwd,
    )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.communicate()


async def run(*arguments, **options):
    """Returns the exit status and the output."""
    async with started(*arguments, **options) as process:
        output, _ = await process.communicate()
    return process.returncode, output.decode()


async def read_until(process, pattern):
    """Returns the match, whose `string` is the output so far."""
    output = ""
    while not (match := re.search(pattern, output)):
        line = await process.stdout.readline()
        assert line, f"the command ended without printing {pattern!r}:\n{output}"
        output += line.decode()
    return match
