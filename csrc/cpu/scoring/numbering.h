// A hash table that gives strings the numbers 0, 1, 2 and so on, in the order in which they are first added.
#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "kernels.h"

namespace tae {

// It holds views, so the strings must outlive it. Unlike std::unordered_map, it allocates nothing for each entry.
class Numbering {
  struct Slot {
    std::uint32_t hash;
    std::int32_t number = -1;  // The slot is free while this is negative.
  };
  std::vector<Slot> slots;
  std::vector<std::string_view> strings;

  // The slot that holds this string, or else the free one where it belongs.
  std::size_t probe(std::string_view string, std::uint32_t hash) const {
    std::size_t place = hash & (slots.size() - 1);
    while (slots[place].number >= 0 && (slots[place].hash != hash || strings[slots[place].number] != string))
      place = (place + 1) & (slots.size() - 1);
    return place;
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
    const auto hash = std::uint32_t(std::hash<std::string_view>()(string));
    Slot& slot = slots[probe(string, hash)];
    if (slot.number < 0) {
      slot = {hash, std::int32_t(strings.size())};
      strings.push_back(string);
    }
    return slot.number;
  }

  // Returns -1 for a string that was never added.
  Index find(std::string_view string) const {
    return slots[probe(string, std::uint32_t(std::hash<std::string_view>()(string)))].number;
  }

  Index size() const { return strings.size(); }
  std::string_view operator[](Index number) const { return strings[number]; }
};

}  // namespace tae
