// The lock-free hash table that holds plans and kernel variants.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

namespace tff {

inline uint64_t HashWords(std::span<const int64_t> words) {
  uint64_t hash = 0;
  // The multiplications do not depend on one another, so they overlap.
  for (int64_t word : words) {
    hash = std::rotl(hash, 7) ^ static_cast<uint64_t>(word) * 0x9e3779b97f4a7c15;
  }
  return hash ^ hash >> 32;
}

// A hash multimap that only grows, so any threads may call Find and Insert without a lock. It owns
// its values, which never move. The buckets cannot be resized without a lock, so each is a tree, in
// which two more bits of the hash choose each next node.
template <typename Value, size_t kBuckets = 128>
class Table {
 public:
  using Key = std::span<const int64_t>;

  Table() = default;
  Table(const Table&) = delete;
  Table& operator=(const Table&) = delete;
  ~Table() {
    for (auto& bucket : buckets_) delete bucket.load();
  }

  // Returns the oldest value under `key` for which `accept(value)` is true, or null.
  template <typename Accept>
  const Value* Find(Key key, Accept&& accept) const {
    const uint64_t hash = HashWords(key);
    const Node* node = buckets_[hash % kBuckets].load(std::memory_order_acquire);
    for (uint64_t path = hash; node != nullptr;
         node = node->Next(path).load(std::memory_order_acquire)) {
      if (node->hash == hash && std::ranges::equal(node->key, key) && accept(node->value)) {
        return &node->value;
      }
    }
    return nullptr;
  }

  const Value* Find(Key key) const {
    return Find(key, [](const Value&) { return true; });
  }

  const Value& Insert(Key key, Value value) {
    Node* node = new Node{HashWords(key), {key.begin(), key.end()}, std::move(value), {}};
    uint64_t path = node->hash;
    std::atomic<Node*>* link = &buckets_[node->hash % kBuckets];
    for (Node* seen = nullptr; !link->compare_exchange_strong(seen, node); seen = nullptr) {
      link = &seen->Next(path);
    }
    return node->value;
  }

 private:
  struct Node {
    uint64_t hash;
    std::vector<int64_t> key;
    Value value;
    mutable std::array<std::atomic<Node*>, 4> children;

    ~Node() {
      for (auto& child : children) delete child.load();
    }
    std::atomic<Node*>& Next(uint64_t& path) const {
      path = std::rotl(path, 2);
      return children[path % 4];
    }
  };

  std::array<std::atomic<Node*>, kBuckets> buckets_{};
};

}  // namespace tff
