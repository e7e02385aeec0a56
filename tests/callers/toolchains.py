"""Builds programs in Go, Java and Node, beside the libraries that tests/support/install.sh fetched."""

import os
import re
import subprocess

from tests.support.programs import CACHE, ROOT, missing, program

LANGUAGES = ["go", "java", "node"]


def run(command, *, cwd=None, stdin="", **variables):
    environment = os.environ | {"no_proxy": "127.0.0.1"} | variables
    done = subprocess.run(
        command, cwd=cwd, env=environment, input=stdin, capture_output=True, text=True, timeout=240
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def build(language, source, directory):
    """The command that runs this source."""
    libraries = CACHE / "providers" / language
    if not libraries.is_dir():
        missing(f"OpenFeature's provider for {language}", "install the toolchain, and run `make test`")
    return {"go": _go, "java": _java, "node": _node}[language](source, directory, libraries)


def _go(source, directory, libraries):
    (directory / "main.go").write_text(source)
    command = [program("go"), "build", "-o", directory / "main", directory / "main.go"]
    run(command, cwd=libraries, CGO_ENABLED="0", GOPROXY="off")
    return [directory / "main"]


def _java(source, directory, libraries):
    [name] = re.findall(r"^public class (\w+)", source, re.MULTILINE)
    (directory / f"{name}.java").write_text(source)
    quick, path = "-XX:TieredStopAtLevel=1", f"{libraries}/*:{directory}"
    run([program("javac"), f"-J{quick}", "-cp", path, directory / f"{name}.java"])
    return [program("java"), quick, "-cp", path, name]


def _node(source, directory, libraries):
    (directory / "main.mjs").write_text(source)
    (directory / "node_modules").symlink_to(libraries / "node_modules")
    return [program("node"), directory / "main.mjs"]


def example(language):
    """The manual's client in this language."""
    fence = "js" if language == "node" else language
    text = (ROOT / "docs/how-to/call-from-other-languages.md").read_text()
    [source] = re.findall(rf"^```{fence}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    return source
