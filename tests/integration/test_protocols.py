import subprocess
import sys
from pathlib import Path

from tests.servers import ROOT


def test_tritonclient_and_kserve(server):
    script = Path(__file__).with_name("protocol_clients.py")
    subprocess.run([ROOT / ".venv-protocol/bin/python", script, server.url], check=True)


def test_schemathesis_finds_no_500_and_no_reply_outside_its_schema(server, tmp_path):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance"
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
    command += ["--checks", f"{checks},response_schema_conformance", "--seed", "1"]
    command += ["--max-examples", "15", "--phases", "examples,fuzzing"]
    subprocess.run([*command, "--suppress-health-check", "all"], check=True, cwd=tmp_path)
