// Division by a multiplication, for numbers under 2^31. A real division takes over 100 cycles, and a short kernel
// would wait for a dozen of them before its first load.

struct Divisor {  // see sources.py
  uint32 value, factor, shift;
};
INLINE int operator/(int n, const Divisor& d) { return uint64(uint32(n)) * d.factor >> d.shift; }
INLINE int operator%(int n, const Divisor& d) { return n - n / d * d.value; }
