"""Whether agent frameworks finish a two-tool loop with only a base URL and a model name."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from tests.support.server import serve_run, shipped_config

NAME = "granite"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=sys.executable, help="one that has the frameworks")
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--runs", default="5", help="of each agent, since their default samples")
    args = parser.parse_args()

    config = shipped_config()
    endpoint = {"task": "text_generation", "name": NAME, "model": args.model}
    config["applications"][0]["args"]["endpoints"] = [endpoint]
    with serve_run(config) as server:
        environment = os.environ | {
            "OPENAI_BASE_URL": f"{server.url}/v1",
            "OPENAI_API_KEY": "unused",
            "OPENAI_AGENTS_DISABLE_TRACING": "1",
        }
        command = [args.python, Path(__file__).with_name("two_tool_loop.py"), NAME, args.runs]
        sys.exit(subprocess.run(command, env=environment, check=False).returncode)


if __name__ == "__main__":
    main()
