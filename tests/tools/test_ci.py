""".ci/run leaves no process behind, however it ends."""

import shutil
import signal
import subprocess

import pytest

# Each step leaves a child, which holds a lock for as long as it lives.
MAKEFILE = """\
lint test-paddlenlp test-install test test-slow:
\texec 9<{lock} && flock --shared 9 && (sleep 120 >/dev/null 2>&1 &) && echo started $@
\t{ending}
"""


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("true", 0),
        ("test $@ != lint || exit 1; sleep 120", 2),
        ("test $@ != test-install", 2),
        ("test $@ != test-slow", 2),
        ("sleep 120", -signal.SIGTERM),
    ],
)
def test_nothing_outlives_it(pytestconfig, tmp_path, ending, status):
    root, lock = tmp_path / "checkout", tmp_path / "lock"
    lock.touch()
    shutil.copytree(pytestconfig.rootpath / ".ci", root / ".ci")
    (root / "Makefile").write_text(MAKEFILE.format(lock=lock, ending=ending))
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit --no-gpg-sign -m steps"):
        subprocess.run(["git", *command.split()], cwd=root, check=True, capture_output=True)
    with subprocess.Popen([root / ".ci/run"], stdout=subprocess.PIPE, text=True) as run:
        assert any(line.startswith("started") for line in run.stdout)
        if status < 0:
            run.send_signal(-status)
        run.communicate(timeout=60)
    assert run.returncode == status
    assert subprocess.run(["flock", "--timeout", "10", lock, "true"]).returncode == 0
