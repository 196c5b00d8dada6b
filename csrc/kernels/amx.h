// The wide kernel's products on Intel's matrix unit.
//
// A tile register holds 16 vectors. An instruction adds `a[item][step] * b[step][lane]` to `c[item][lane]` over 16
// steps of bf16 pairs, which is the wide kernel's layout as it is. It sums them apart and adds once, so a running sum
// may stay in `c`.
#pragma once

#include "wide_products.h"

namespace pagefold::PAGEFOLD_ISA {

// Whether an arithmetic's products go through its `Tiles`.
template <class Arithmetic>
constexpr bool kInTiles = requires { typename Arithmetic::Tiles; };

// The items of a product come in multiples of this, and its steps in multiples of half.
constexpr int kTileItems = 32;

#ifdef PAGEFOLD_AMX

struct AmxArithmetic : Bf16Arithmetic {
  // Tile registers are usable while one lives.
  class Tiles {
   public:
    Tiles() { _tile_loadconfig(&kShapes); }
    ~Tiles() { _tile_release(); }

    // Sets `c[item][vector]` to the sum of `a[item][step] * b[step][vector]`, or adds that to it. `a` has a step stride
    // of 1. Advances `later` once for each `kTileItems` items.
    template <int Vectors, bool Add, class Later>
    static void multiply(Scalars a, int items, const Floats* b, int steps, Floats* c, Later& later) {
      for (int item = 0; item < items; item += kTileItems, a.data += kTileItems * a.item_stride) {
        later.advance();
        asm volatile("" ::: "memory");  // GCC does not know that tile loads and stores touch memory
        for (int j = 0; j + 2 <= Vectors; j += 2) product<Vectors, Add, true>(a, b + j, steps, c + item * Vectors + j);
        if (Vectors % 2) product<Vectors, Add, false>(a, b + Vectors - 1, steps, c + (item + 1) * Vectors - 1);
        asm volatile("" ::: "memory");
      }
    }

   private:
    // Of `kTileItems` items, and one vector or `Two`. Registers 0 to 3 hold `c`, 4 and 5 `a`, and 6 and 7 `b`.
    template <int Vectors, bool Add, bool Two>
    PAGEFOLD_INLINE static void product(Scalars a, const Floats* b, int steps, Floats* c) {
      const long a_bytes = a.item_stride * sizeof(float), bytes = Vectors * sizeof(Floats);  // from row to row
      Floats* const lower_c = c + 16 * Vectors;
      if (Add) {
        _tile_loadd(0, c, bytes);
        _tile_loadd(1, lower_c, bytes);
        if (Two) _tile_loadd(2, c + 1, bytes);
        if (Two) _tile_loadd(3, lower_c + 1, bytes);
      } else {
        _tile_zero(0);
        _tile_zero(1);
        if (Two) _tile_zero(2);
        if (Two) _tile_zero(3);
      }
      for (int step = 0; step < steps; step += 16, b += 16 * Vectors) {
        _tile_loadd(4, a.data + step, a_bytes);
        _tile_loadd(6, b, bytes);
        _tile_dpbf16ps(0, 4, 6);
        _tile_loadd(5, a.data + 16 * a.item_stride + step, a_bytes);
        _tile_dpbf16ps(1, 5, 6);
        if (!Two) continue;
        _tile_loadd(7, b + 1, bytes);
        _tile_dpbf16ps(2, 4, 7);
        _tile_dpbf16ps(3, 5, 7);
      }
      _tile_stored(0, c, bytes);
      _tile_stored(1, lower_c, bytes);
      if (Two) _tile_stored(2, c + 1, bytes);
      if (Two) _tile_stored(3, lower_c + 1, bytes);
    }

    struct alignas(64) Shapes {
      std::uint8_t palette, first_row, reserved[14];
      std::uint16_t row_bytes[16];
      std::uint8_t rows[16];
    };
    static constexpr Shapes kShapes{1, 0, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
  };
};

#endif

}  // namespace pagefold::PAGEFOLD_ISA
