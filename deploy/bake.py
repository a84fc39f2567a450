"""Fills an image's cache of models. Its one argument holds those of `memfit serve`: "MODEL... [flags]".

It starts a server on loopback, and stops it once that has loaded the models. So only the files that memfit
reads are downloaded, and a model that the image cannot run fails the build.
"""

import shlex
import subprocess
import sys


def bake(arguments: list[str]) -> int:
    command = ["memfit", "serve", *arguments, "--preload", "--host", "127.0.0.1", "--port", "0"]
    has_served = False
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        for line in server.stderr or ():
            print(line, end="", file=sys.stderr)
            if line.startswith("serving on"):
                has_served = True
                server.terminate()
    return server.returncode or int(not has_served)


if __name__ == "__main__":
    arguments = shlex.split(sys.argv[1])
    if "--quiet" in arguments:
        sys.exit("MODELS cannot have --quiet: the server's log tells when the models are loaded")
    sys.exit(bake(arguments) if arguments else 0)
