// The last resort for a sum: every bit of every term, as integers.
#include <algorithm>
#include <cmath>

#include "../kernels.h"

double samebits::general::exact_sum(const Factors& terms) {
    constexpr int LOWEST = -416, DIGITS = 26;  // of 32 bits, from two below a product's last to past any sum's first
    __int128 digits[DIGITS] = {};
    for (Index i = 0; i < terms.length; i++) {
        int power;
        const double fraction = std::frexp(double(terms.a[i * terms.a_along]) * terms.b[i * terms.b_along], &power);
        const int place = power - 53 - LOWEST;
        digits[place / 32] += __int128(int64_t(fraction * 0x1p53)) * (int64_t(1) << place % 32);
    }
    auto carry = [&] {
        for (int i = 0; i + 1 < DIGITS; i++) digits[i + 1] += digits[i] >> 32, digits[i] &= 0xFFFFFFFF;
    };
    carry();
    const bool negative = digits[DIGITS - 1] < 0;
    for (__int128& digit : digits) digit = negative ? -digit : digit;
    carry();
    int top = DIGITS - 1;
    while (top > 2 && !digits[top]) top--;
    const bool has_more = std::any_of(digits, digits + top - 2, [](__int128 digit) { return digit != 0; });
    const __int128 leading = digits[top] << 64 | digits[top - 1] << 32 | digits[top - 2] | has_more;  // 65 bits or more
    return std::ldexp(double(negative ? -leading : leading), LOWEST + 32 * (top - 2));
}
