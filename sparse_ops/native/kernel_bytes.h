// Tables by mask byte, for instruction sets that cannot expand or compress by a mask.

struct ByteTables {
    alignas(64) uint8_t spread_shorts[256][16];  // byte shuffles; 0x80 selects zero on x86 and on Arm
    alignas(64) uint8_t spread_bytes[256][16];   // the same from int8, into the high half of each int16
    alignas(64) uint16_t set_bits[256][8];
    uint8_t counts[256];

    constexpr ByteTables() : spread_shorts(), spread_bytes(), set_bits(), counts() {
        for (int mask = 0; mask < 256; mask++)
            for (int bit = 0, used = 0; bit < 8; bit++) {
                bool set = mask >> bit & 1;
                spread_shorts[mask][2 * bit] = set ? 2 * used : 0x80;
                spread_shorts[mask][2 * bit + 1] = set ? 2 * used + 1 : 0x80;
                spread_bytes[mask][2 * bit] = 0x80;
                spread_bytes[mask][2 * bit + 1] = set ? used : 0x80;
                if (set) set_bits[mask][used++] = bit;
                counts[mask] = used;
            }
    }
};

constexpr ByteTables TABLES;

template <int16_t STRIDE> INLINE void list_columns(const uint8_t* mask, int first, uint16_t* out) {
    typedef uint16_t Eight __attribute__((vector_size(16)));
    Eight base = Eight{} + uint16_t(first);
    UNROLL for (int i = 0; i < WORD / 8; i++, base += 8) {
        const unsigned bits = mask[i];
        store(out, (load<Eight>(TABLES.set_bits[bits]) + base) * uint16_t(STRIDE));
        out += TABLES.counts[bits];
    }
}
