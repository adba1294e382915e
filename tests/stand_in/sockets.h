#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

namespace tpload::stand_in {

/// A Unix socket to every other rank. Their names are abstract, so they leave no files behind.
class SocketMesh {
 public:
  SocketMesh(std::string name, int rank, int size);
  SocketMesh(const SocketMesh&) = delete;
  SocketMesh& operator=(const SocketMesh&) = delete;
  ~SocketMesh();

  /// Makes the connections that can be made now. True once all are there.
  bool connect_some();

  /// These move what they can without blocking, and shorten `rest`. False if the peer is gone.
  bool write_some(int peer, std::span<std::byte>& rest) const;
  bool read_some(int peer, std::span<std::byte>& rest) const;

 private:
  void dial(int peer);
  bool answer();

  std::string name_;
  int rank_;
  int listener_;
  std::vector<int> sockets_;
};

}  // namespace tpload::stand_in
