"""Write a real Slurm's answers into `cases.txt`: python -m tests.cli.slurm.record WRAPPER

`WRAPPER COMMAND…` must run a command as root beside a throwaway Slurm, of the form that `cases.py` describes, with
SLURM_CONF and the socket `munge` in one folder. This adds the database that sacct needs, so slurmdbd and
mariadb-server must be installed too. It takes a few minutes, as Slurm is slow to restart a job that was requeued.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.cli.slurm.cases import FILE, read_cases, run_cases

ADD_ACCOUNTING = r"""
cd "$(dirname "$SLURM_CONF")"
mariadb-install-db --datadir="$PWD/db" --user=root --auth-root-authentication-method=normal > db.log
mariadbd --no-defaults --datadir="$PWD/db" --user=root --socket="$PWD/db.sock" --bind-address=127.0.0.1 2> db.log &
until mariadb-admin --socket=db.sock ping > db.log 2>&1; do sleep 0.2; done
printf '%s\n' "AuthInfo=socket=$PWD/munge" DbdHost=localhost SlurmUser=root "PidFile=$PWD/dbd.pid" \
    StorageType=accounting_storage/mysql StorageHost=127.0.0.1 StorageUser=root > slurmdbd.conf
chmod 600 slurmdbd.conf
slurmdbd
scontrol shutdown
printf '%s\n' AccountingStorageType=accounting_storage/slurmdbd AccountingStorageHost=localhost \
    "AccountingStoragePass=$PWD/munge" AccountingStoreFlags=job_comment FirstJobId=50000 >> "$SLURM_CONF"
until sacct > db.log 2>&1 && [ ! -e n1.pid ] && [ ! -e n2.pid ] && [ ! -e controller.pid ]; do sleep 0.2; done
slurmctld; slurmd -N n1; slurmd -N n2
until sacctmgr --noheader list cluster | grep -q .; do sleep 0.2; done
sacctmgr --immediate add account lab > db.log
sacctmgr --immediate add user root account=lab > db.log
until [ "$(sinfo --noheader --states idle --responding --format %D 2> db.log)" = 2 ]; do sleep 0.2; done
"""


def record():
    subprocess.run(["bash", "-e", "-c", ADD_ACCOUNTING], check=True, timeout=120)
    cases = read_cases()
    with tempfile.TemporaryDirectory() as folder:
        printed = run_cases(cases, folder, os.environ, timeout_s=300)
    heading = FILE.read_text().partition("=== ")[0]
    FILE.write_text(heading + "".join(f"=== {name}\n{script}---\n{printed[name][0]}" for name, script, _ in cases))


if __name__ == "__main__":
    if len(sys.argv) == 2:
        sys.exit(subprocess.run([Path(sys.argv[1]).absolute(), sys.executable, "-m", __spec__.name]).returncode)
    record() if "SLURM_CONF" in os.environ else sys.exit(__doc__)
