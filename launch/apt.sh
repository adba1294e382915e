# shellcheck shell=bash
# Installing Debian packages, for the scripts that source this file.

has_program() { command -v "$1" >/dev/null; }

can_use_apt() {
  has_program apt-get || return 1
  ((EUID == 0)) && return 0
  has_program sudo || return 1
  sudo -n true 2>/dev/null || { [[ -t 0 ]] && sudo -v; }
}

apt_install() {
  local as_root=(env DEBIAN_FRONTEND=noninteractive)
  ((EUID == 0)) || as_root=(sudo "${as_root[@]}")
  echo "setup: installing with apt: $*"
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" apt-get install -y -qq --no-install-recommends "$@"
}
