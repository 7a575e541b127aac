# Sourced by the scripts beside it, from the repository's root.

# Incremental state and line tables are slow to write. A panic names its line without them.
export CARGO_INCREMENTAL=0 CARGO_PROFILE_DEV_DEBUG=false
# Inlining between a crate's codegen units takes longer than it saves in the tests.
export CARGO_PROFILE_DEV_LTO=off
export CARGO_TARGET_DIR
CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-target}")
export tools_folder=${XDG_CACHE_HOME:-$HOME/.cache}/h3run-ci

# Sets $config to cargo's arguments for these settings of the dev profile's packages.
configure_packages() {
  config=()
  for setting; do config+=(--config "profile.dev.package.$setting"); done
}

step() { printf '\n== %s (%d s)\n' "$*" "$SECONDS"; }

apt_install() {
  local sudo=()
  ((EUID == 0)) || sudo=(sudo)
  "${sudo[@]}" apt-get update -q
  "${sudo[@]}" apt-get install -qy --no-install-recommends "$@"
}

need_ffmpeg() { type ffprobe &>/dev/null || apt_install ffmpeg; }

need_cross_compiler() {
  type aarch64-linux-gnu-g++ &>/dev/null || apt_install gcc-aarch64-linux-gnu g++-aarch64-linux-gnu libc6-dev-arm64-cross
}

need_qemu() { type qemu-aarch64 &>/dev/null || apt_install qemu-user; }

# Runs the demo in an empty folder outside the checkout. The arguments start the binary.
check_demo() (
  folder=$(mktemp -d)
  trap 'rm -rf "$folder"' EXIT
  cd "$folder" || exit
  "$@" demo --device cpu --output demo.mp4
  streams=$(ffprobe -v error -count_frames -show_entries stream=codec_name,nb_read_frames -of csv=p=0 demo.mp4)
  expected=$'^h264,[1-9][0-9]*\naac,[1-9][0-9]*$'
  if [[ ! $streams =~ $expected ]]; then
    echo "the demo's clip should have picture and sound, but has: $streams" >&2
    exit 1
  fi
)
