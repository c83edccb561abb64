// Tables by mask byte, for instruction sets that cannot expand or compress by a mask.

// Byte shuffles that spread packed values over 8 shorts; an 8-bit one lands in the high byte. 0x80 selects zero on
// x86 and on Arm. With `before`, the values end at element 8. With `after`, they start at element 8 modulo 16 bytes.
template <int SIZE> struct SpreadTables {
    alignas(64) uint8_t before[256][16], after[256][16];

    constexpr SpreadTables() : before(), after() {
        for (int mask = 0; mask < 256; mask++)
            for (int byte = 0; byte < 16; byte++) {
                const bool zero = !(mask >> byte / 2 & 1) || byte % 2 + SIZE < 2;
                const int place = __builtin_popcount(mask & ((1 << byte / 2) - 1)) * SIZE + byte % SIZE + 8 * SIZE;
                before[mask][byte] = zero ? 0x80 : place - __builtin_popcount(mask) * SIZE;
                after[mask][byte] = zero ? 0x80 : place % 16;
            }
    }
};

template <class Value> constexpr SpreadTables<sizeof(Value)> SPREAD;

struct BitTables {
    alignas(64) uint16_t set_bits[256][8];
    uint8_t counts[256];

    constexpr BitTables() : set_bits(), counts() {
        for (int mask = 0; mask < 256; mask++)
            for (int bit = 0; bit < 8; bit++)
                if (mask >> bit & 1) set_bits[mask][counts[mask]++] = bit;
    }
};

constexpr BitTables TABLES;

template <int16_t STRIDE> struct ColumnLister {
    typedef uint16_t Eight __attribute__((vector_size(16)));
    Eight first{};

    INLINE Index next(const uint8_t* mask, uint16_t* out) {
        Index count = 0;
        UNROLL for (int i = 0; i < 4; i++, first += uint16_t(8 * STRIDE)) {
            const unsigned bits = mask[i];
            store(out + count, load<Eight>(TABLES.set_bits[bits]) * uint16_t(STRIDE) + first);
            count += TABLES.counts[bits];
        }
        return count;
    }
};
