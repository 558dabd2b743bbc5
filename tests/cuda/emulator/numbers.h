// The 16-bit number types, on the host.
#pragma once

inline float from_bf16(unsigned short bits) { return __builtin_bit_cast(float, unsigned{bits} << 16); }
inline float from_f16(unsigned short bits) { return float(__builtin_bit_cast(_Float16, bits)); }

// Both round to the nearest, and to even on a tie.
inline unsigned to_f16(float value) { return __builtin_bit_cast(unsigned short, _Float16(value)); }
inline unsigned to_bf16(float value) {
    const unsigned bits = __builtin_bit_cast(unsigned, value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
