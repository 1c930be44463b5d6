// A hash table that gives strings the numbers 0, 1, 2 and so on, in the order in which they are first added.
#pragma once

#include <algorithm>
#include <cstring>
#include <functional>
#include <string_view>
#include <vector>

#include "kernels.h"

namespace tae {

// It holds views, so the strings must outlive it. Looking a string up is mostly waiting for memory, so a slot holds the
// start of its string too. Then one cache line decides for all but long strings, and `prefetch` can fetch it early.
class Numbering {
  struct Key {
    char start[11]{};
    std::uint8_t size = 0;  // It stops counting one past the size of `start`.

    Key() = default;
    explicit Key(std::string_view string) : size(std::min(string.size(), sizeof(start) + 1)) {
      string.copy(start, sizeof(start));
    }
  };
  struct Slot {
    Key key;
    std::int32_t number = -1;  // The slot is free while this is negative.
  };
  std::vector<Slot> slots;
  std::vector<std::string_view> strings;

  std::size_t home(std::string_view string) const { return std::hash<std::string_view>()(string) & (slots.size() - 1); }

  // The slot that holds this string, or else the free one where it belongs.
  std::size_t probe(std::string_view string, const Key& key) const {
    for (std::size_t place = home(string);; place = (place + 1) & (slots.size() - 1)) {
      const Slot& slot = slots[place];
      if (slot.number < 0) return place;
      if (std::memcmp(&slot.key, &key, sizeof(Key))) continue;
      if (string.size() <= sizeof(key.start) || strings[slot.number] == string) return place;
    }
  }

 public:
  // Empties the table, and makes room for `most` strings.
  void reset(std::size_t most) {
    std::size_t size = 2;
    while (size < 2 * most) size *= 2;
    slots.assign(size, {});
    strings.clear();
    strings.reserve(most);
  }

  Index add(std::string_view string) {
    const Key key(string);
    Slot& slot = slots[probe(string, key)];
    if (slot.number < 0) {
      slot = {key, std::int32_t(strings.size())};
      strings.push_back(string);
    }
    return slot.number;
  }

  // Returns -1 for a string that was never added.
  Index find(std::string_view string) const { return slots[probe(string, Key(string))].number; }

  void prefetch(std::string_view string) const { __builtin_prefetch(&slots[home(string)]); }

  Index size() const { return strings.size(); }
  std::string_view operator[](Index number) const { return strings[number]; }
};

}  // namespace tae
