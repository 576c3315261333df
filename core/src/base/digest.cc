#include "base/digest.h"

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>

namespace tenon {
namespace {

static_assert(std::endian::native == std::endian::little);

using DigestState = std::array<uint64_t, 8>;
constexpr size_t kDigestBlock = 128;
constexpr size_t kDigestBytes = 32;

constexpr DigestState kInitialState = {0x6a09e667f3bcc908, 0xbb67ae8584caa73b, 0x3c6ef372fe94f82b,
                                       0xa54ff53a5f1d36f1, 0x510e527fade682d1, 0x9b05688c2b3e6c1f,
                                       0x1f83d9abfb41bd6b, 0x5be0cd19137e2179};

// The order in which each round reads the sixteen words, one hexadecimal digit for each.
constexpr std::array<uint64_t, 10> kWordOrder = {
    0x0123456789abcdef, 0xea489fd61c02b753, 0xb8c052fdae367194, 0x7931dcbe265a40f8,
    0x905724afe1bc683d, 0x2c6a0b834d75fe19, 0xc51fed4a0763928b, 0xdb7ec13950f4862a,
    0x6fe9b308c2d714a5, 0xa2847615fb9e3cd0};

void Compress(DigestState& state, std::string_view block, uint64_t bytes_so_far, bool last) {
  std::array<uint64_t, 16> words{};
  if (!block.empty()) std::memcpy(words.data(), block.data(), block.size());
  std::array<uint64_t, 16> v{};
  for (size_t i = 0; i < 8; ++i) {
    v[i] = state[i];
    v[i + 8] = kInitialState[i];
  }
  v[12] ^= bytes_so_far;
  if (last) v[14] = ~v[14];

#pragma GCC unroll 12
  for (size_t round = 0; round < 12; ++round) {
    const auto word = [&](size_t i) {
      return words[(kWordOrder[round % 10] >> (60 - 4 * i)) % 16];
    };
    // Four columns, then four diagonals.
#pragma GCC unroll 8
    for (size_t i = 0; i < 8; ++i) {
      const size_t slant = i / 4;
      uint64_t& a = v[i % 4];
      uint64_t& b = v[4 + ((i + slant) % 4)];
      uint64_t& c = v[8 + ((i + 2 * slant) % 4)];
      uint64_t& d = v[12 + ((i + 3 * slant) % 4)];
      a += b + word(2 * i);
      d = std::rotr(d ^ a, 32);
      c += d;
      b = std::rotr(b ^ c, 24);
      a += b + word((2 * i) + 1);
      d = std::rotr(d ^ a, 16);
      c += d;
      b = std::rotr(b ^ c, 63);
    }
  }
  for (size_t i = 0; i < 8; ++i) state[i] ^= v[i] ^ v[i + 8];
}

}  // namespace

std::string Digest(std::string_view bytes) {
  DigestState state = kInitialState;
  state[0] ^= 0x01010000U | kDigestBytes;  // unkeyed and sequential
  size_t done = 0;
  for (; bytes.size() - done > kDigestBlock; done += kDigestBlock) {
    Compress(state, bytes.substr(done, kDigestBlock), done + kDigestBlock, false);
  }
  Compress(state, bytes.substr(done), bytes.size(), true);

  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text;
  for (size_t i = 0; i < kDigestBytes; ++i) {
    const uint64_t byte = (state[i / 8] >> (8 * (i % 8))) % 256;
    text += {kDigits[byte / 16], kDigits[byte % 16]};
  }
  return text;
}

}  // namespace tenon
