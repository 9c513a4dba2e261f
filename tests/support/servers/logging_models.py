"""Actions that make a model write output in every way, and a server whose log is JSON."""

import json

from tests.support.server import Server, wait_for

LOGGING_ACTIONS = """
import logging, warnings
logging.basicConfig(level=logging.INFO, format="%(message)s")

def say(text):
    print("print", text)
    print("eprint", text, file=sys.stderr)
    logging.info("logging.info %s", text)
    logging.error("logging.error %s", text)
    warnings.warn(f"warn {text}")
    pb_utils.Logger.log_warn(f"Logger {text}")
    os.write(1, f"native {text}\\n".encode())
    subprocess.run(["sh", "-c", 'printf "child %s\\\\n" "$0" >&2', text])

def bar():
    for step in range(101):
        print(f"\\rstep {step}", end="", flush=True)
    print()

def last_words():
    print("unfinished", end="", flush=True)
    os.write(2, b"dying")
    segfault()

def flood():
    for _ in range(20):
        os.write(1, b"y\\n" * 30_000)
    os.write(1, b"the end\\n")

def chatter():
    for number in range(3000):
        print(number, "x" * 200)
        os.write(2, b"x" * 200 + b"\\n")

ACTIONS |= {"say": say, "bar": bar, "last": last_words, "flood": flood, "chatter": chatter}
ACTIONS["verbose"] = pb_utils.Logger.log_verbose
"""
FORGED_LOG_LINES = (
    'x\nE0101 00:00:00.000000 1 scheduler] forged\r<0>forged\n{"level":"error"}\x1b[2K\u2028'
)


class JsonServer(Server):
    """A `Server` that logs in JSON, with methods that find its records."""

    def __init__(self, repository, *flags, **options):
        super().__init__(repository, "--log-format=json", *flags, **options)

    def __enter__(self):
        try:
            self.port = int(self.wait_for_log(r'"message":"HTTP +\S+:(\d+)"')[1])
            wait_for(self.ready, "readiness")
        except BaseException:
            self.close()
            raise
        return self

    def records(self, **fields):
        records = map(json.loads, self.log.split("\n")[:-1])
        return [one for one in records if fields.items() <= one.items()]

    def record(self, containing="", **fields):
        """Wait for a record with these fields whose message contains this text, and return the
        last.
        """

        def found():
            return [one for one in self.records(**fields) if containing in one["message"]]

        return wait_for(found, f"a record with {containing!r} and {fields}", limit_s=20)[-1]
