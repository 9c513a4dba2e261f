#!/bin/bash
# usage: boot.sh FOLDER [PATH...]
#
# Boots this machine's systemd as PID 1 of throwaway namespaces, runs FOLDER/units/test.service, and
# exits with its status. Needs root. Inside, FOLDER is /srv; /usr and each PATH are read-only; the
# only network is a loopback of its own; and all else is empty and in memory.
set -euo pipefail
LIMIT_S=110

outside() {
  folder=$(realpath "$1")
  root=$(mktemp -d)
  ours=$(findmnt -nt cgroup2 -o TARGET | head -1)$(sed -n 's/^0:://p' /proc/self/cgroup)
  cgroup=$ours/shoal-test-$$
  mkdir "$cgroup"
  trap clean_up EXIT
  timeout -s KILL "$LIMIT_S" bash -c 'echo $$ >"$1/cgroup.procs"; shift; exec "$@"' _ "$cgroup" \
    unshare --pid --fork --kill-child --mount --propagation private --net --ipc --uts --cgroup \
    bash "$(realpath "$0")" --inside "$folder" "$root" "${@:2}" </dev/null
}

clean_up() {
  echo 1 >"$cgroup/cgroup.kill"
  for _ in $(seq 50); do
    grep -q 'populated 0' "$cgroup/cgroup.events" && break
    sleep 0.1
  done
  find "$cgroup" -depth -type d -exec rmdir {} +
  rmdir "$root"
}

make_files() {
  mkdir -p usr etc proc sys dev run tmp var/{tmp,log,lib,cache} root home srv old
  chmod 1777 tmp var/tmp
  for name in bin sbin lib lib64; do ln -s "usr/$name" "$name"; done
  ln -s ../run var/run
  mount --bind -o ro /usr usr
  mount --bind "$1" srv
  for path in "${@:2}"; do
    mkdir -p ".$path"
    mount --bind -o ro "$path" ".$path"
  done
  cp /etc/os-release /etc/ld.so.cache etc/
  cp -a /etc/alternatives etc/
  echo 'root:x:0:0::/root:/bin/sh' >etc/passwd
  echo 'root:x:0:' >etc/group
  tr -d - </proc/sys/kernel/random/uuid >etc/machine-id
}

mount_kernel_files() {
  mount -t proc proc proc
  mount --bind -o ro proc/sys proc/sys
  [[ ! -e proc/sysrq-trigger ]] || mount --bind -o ro proc/sysrq-trigger proc/sysrq-trigger
  mount -t sysfs -o ro sysfs sys
  mount -t cgroup2 cgroup2 sys/fs/cgroup
  mount -t tmpfs -o mode=755 run run
  mount -t tmpfs -o mode=755 dev dev
  mkdir dev/shm dev/pts
  mount -t tmpfs -o mode=1777 shm dev/shm
  mount -t devpts -o newinstance,ptmxmode=666 devpts dev/pts
  ln -s pts/ptmx dev/ptmx
  for node in null:3 zero:5 full:7 random:8 urandom:9; do
    mknod -m 666 "dev/${node%:*}" c 1 "${node#*:}"
  done
  mknod -m 666 dev/tty c 5 0
}

# Of the machine's own units only the journal is there: no udev, sysctl, tmpfiles or timesyncd.
make_units() {
  local units=etc/systemd/system
  mkdir -p $units
  cp -r srv/units/. $units/
  for target in sysinit basic sockets shutdown network multi-user; do
    printf '[Unit]\nDefaultDependencies=no\n' >$units/$target.target
  done
  printf 'Wants=systemd-journald.service\nAfter=systemd-journald.service\n' >>$units/sysinit.target
  cp /usr/lib/systemd/system/systemd-journald.{service,socket} $units/
  sed -i '/^Sockets=/c Sockets=systemd-journald.socket' $units/systemd-journald.service
  printf '[Journal]\nStorage=volatile\nReadKMsg=no\nAudit=\n' >etc/systemd/journald.conf
}

inside() {
  umask 022
  mount -t tmpfs -o mode=755 root "$2"
  cd "$2"
  make_files "$1" "${@:3}"
  mount_kernel_files
  make_units
  pivot_root . old
  cd /
  umount -l /old
  mount --make-rshared /
  local dropped=-sys_time,-sys_module,-sys_boot,-sys_rawio,-syslog,-wake_alarm
  exec setpriv --bounding-set $dropped,-audit_control,-audit_read,-audit_write \
    env -i container=shoal-test SYSTEMD_UNIT_PATH=/etc/systemd/system:/run/systemd/transient \
    /usr/lib/systemd/systemd --system --unit=test.service --log-target=journal
}

PATH=$PATH:/usr/sbin:/sbin
if [[ $1 == --inside ]]; then inside "${@:2}"; else outside "$@"; fi
