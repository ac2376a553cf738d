"""A stand-in for GitHub's runner. It starts, talks and ends as that does, and runs each job's script in bash."""

import io
import tarfile

# GitHub's passes its arguments on in full view, needs to write beside itself, refuses root, and hides most exit codes.
RUN = """#!/bin/bash
cd "$(dirname "$0")"
cp -f run-helper.sh.template run-helper.sh
./run-helper.sh $*
[ $? = 7 ] && [ "$ACTIONS_RUNNER_RETURN_VERSION_DEPRECATED_EXIT_CODE" = 1 ] && exit 7
echo "Exiting runner..."
"""
HELPER = """#!/bin/bash
[ "$(id -u)" = 0 ] && [ -z "$RUNNER_ALLOW_RUNASROOT" ] && { echo "not as root"; exit 1; }
bin/Runner.Listener run $*
"""
LISTENER = """#!/bin/bash
config=$ACTIONS_RUNNER_INPUT_JITCONFIG
unset ACTIONS_RUNNER_INPUT_JITCONFIG
export SERVICE=$(base64 -d <<<"$config")
ask() { curl -sSf -K <(echo "url = $SERVICE/$1") "${@:2}"; }
hold() { ask hold; }
export -f ask hold
say() { echo "$(date -u '+%F %TZ'): $*"; }
echo "$config" >.credentials && mkdir -p _work || exit 1
echo "Current runner version: 'VERSION'"
say Listening for Jobs
ask next -o _work/job.sh || exit 1
say "Running job: $(sed -n 's/^# name: //p' _work/job.sh)"
(echo ${PIPELINE_JOB_OOMSCOREADJ:-500} >/proc/self/oom_score_adj; cd _work && bash -e job.sh) >/tmp/job.log 2>&1
code=$?
ask "done-$code" --data-binary @/tmp/job.log
[ $code = 0 ] && result=Succeeded || result=Failed
say "Job it completed with result: $result"
"""


def files(version):
    return {
        "run.sh": RUN,
        "run-helper.sh.template": HELPER,
        "bin/Runner.Listener": LISTENER.replace("VERSION", version),
        "bin/version": version,
    }


def write(folder, scripts):
    for name, text in scripts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    return folder


def archive(version):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w:gz") as tar:
        for name, text in files(version).items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(text), 0o755
            tar.addfile(entry, io.BytesIO(text.encode()))
    return data.getvalue()
