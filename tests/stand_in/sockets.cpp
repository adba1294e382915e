#include "sockets.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "core/errors.h"
#include "misuse.h"

namespace tpload::stand_in {
namespace {

constexpr int kNoSocket = -1;

struct Address {
  Address(const std::string& name, int rank) {
    cat(name, "-", rank).copy(local.sun_path + 1, sizeof local.sun_path - 1);
  }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&local); }

  sockaddr_un local{.sun_family = AF_UNIX};
};

int open_socket() {
  const int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  if (fd < 0) throw failure("the stand-in cannot open a socket: ", errno_text());
  return fd;
}

template <class Move>
bool move_some(std::span<std::byte>& rest, const Move& move) {
  while (!rest.empty()) {
    const ssize_t moved = move();
    if (moved <= 0) return moved < 0 && (errno == EAGAIN || errno == EINTR);
    rest = rest.subspan(moved);
  }
  return true;
}

}  // namespace

SocketMesh::SocketMesh(std::string name, int rank, int size)
    : name_(std::move(name)), rank_(rank), listener_(open_socket()), sockets_(size, kNoSocket) {
  if (bind(listener_, Address(name_, rank).get(), sizeof(sockaddr_un)) != 0 ||
      listen(listener_, size) != 0) {
    misuse("rank ", rank, " cannot join the NCCL communicator: ", errno_text());
  }
}

SocketMesh::~SocketMesh() {
  close(listener_);
  for (const int fd : sockets_) {
    if (fd != kNoSocket) close(fd);
  }
}

void SocketMesh::dial(int peer) {
  const int fd = open_socket();
  if (connect(fd, Address(name_, peer).get(), sizeof(sockaddr_un)) == 0 &&
      send(fd, &rank_, sizeof rank_, MSG_NOSIGNAL) == sizeof rank_) {
    sockets_[peer] = fd;
  } else {
    close(fd);
  }
}

bool SocketMesh::answer() {
  const int fd = accept4(listener_, nullptr, nullptr, SOCK_CLOEXEC);
  if (fd < 0) return false;
  int peer = 0;
  if (recv(fd, &peer, sizeof peer, MSG_WAITALL) != sizeof peer) {
    close(fd);
    return false;
  }
  if (peer >= std::ssize(sockets_)) misuse("ranks disagree on the NCCL communicator's size");
  sockets_[peer] = fd;
  return true;
}

bool SocketMesh::connect_some() {
  for (int peer = 0; peer < rank_; ++peer) {
    if (sockets_[peer] == kNoSocket) dial(peer);
  }
  while (answer()) {
  }
  return std::ranges::count(sockets_, kNoSocket) == 1;
}

bool SocketMesh::write_some(int peer, std::span<std::byte>& rest) const {
  return move_some(rest, [&] {
    return send(sockets_[peer], rest.data(), rest.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  });
}

bool SocketMesh::read_some(int peer, std::span<std::byte>& rest) const {
  return move_some(rest,
                   [&] { return recv(sockets_[peer], rest.data(), rest.size(), MSG_DONTWAIT); });
}

}  // namespace tpload::stand_in
