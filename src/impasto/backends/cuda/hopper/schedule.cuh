// How tiles of 128 queries are dealt out to pairs of blocks that stay on their processors. See schedule.py.
//
// A unit is two tiles, which share the loads of their keys if they are of one head. Pairs take whole units in turn, and
// at the end an even share of the other units' blocks of keys. Such a share starts and ends within a unit. A pair begins
// it with the piece that the next pair will finish, so none waits for long, and only ever for one launched before it.

struct Schedule {  // mirrored in schedule.py
  char* handovers;
  int tiles, pairs, rounds;
  int share, longer;             // of the blocks that the rounds leave; the first `longer` pairs take one more
  Divisor blocks;                // of a head's keys
  Divisor across, heads, group;  // the tiles of a head, the heads of an image, and those that share their keys
};

struct Tile {
  int query, head, image, key_head;  // the last counts on through the images

  // If the last unit has one tile, both blocks work it out.
  INLINE Tile(const Schedule& s, int unit, int rank) {
    const int tile = min(2 * unit + rank, s.tiles - 1), heads = tile / s.across;
    query = tile % s.across * 128, image = heads / s.heads, head = heads % s.heads, key_head = heads / s.group;
  }
};

// A run of one unit's blocks of keys. It is empty after a pair's last.
struct Piece {
  int unit, first, end;

  INLINE Piece(const Schedule& s, int index) {
    const int pair = blockIdx.x / 2, blocks = s.blocks.value;
    if (index < s.rounds) {
      unit = index * s.pairs + pair, first = 0, end = 2 * unit < s.tiles ? blocks : 0;
      return;
    }
    const int low = pair * s.share + min(pair, s.longer), high = low + s.share + (pair < s.longer);
    const int late = (high + blocks - 1) / s.blocks - 1 - (index - s.rounds);
    unit = s.rounds * s.pairs + late, first = max(low - late * blocks, 0), end = min(high - late * blocks, blocks);
  }

  INLINE bool exists() const { return first < end; }
  INLINE bool hands_over(const Schedule& s) const { return end < s.blocks.value; }
  INLINE bool takes_over() const { return first > 0; }
  INLINE Tile tile(const Schedule& s) const { return {s, unit, int(blockIdx.x % 2)}; }
  INLINE bool shares_keys(const Schedule& s) const { return Tile(s, unit, 0).key_head == Tile(s, unit, 1).key_head; }
};

// A warp's partial sums on their way to the same warp of the next pair: 17 float4 a thread, and then a flag.
// The scratch is never cleared, so the flag is 64 arbitrary bits, which its reader wipes.
struct Handover {
  static constexpr int BYTES = 17 * 32 * 16 + 128;
  static constexpr uint64 READY = 0x7fd3a5c97fe1b68dull;
  char* place;
  int lane;

  INLINE static Handover to_next(const Schedule& s, int warp, int lane) {
    return {s.handovers + (8 * blockIdx.x + warp) * BYTES, lane};
  }
  INLINE static Handover from_earlier(const Schedule& s, int warp, int lane) {
    return {s.handovers + (8 * (blockIdx.x - 2) + warp) * BYTES, lane};
  }

  INLINE float4* sums() const { return reinterpret_cast<float4*>(place) + lane; }  // a thread's are 32 apart
  INLINE uint64* flag() const { return reinterpret_cast<uint64*>(place + BYTES - 128); }

  INLINE void publish() const {
    __syncwarp();
    if (lane == 0) asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(flag()), "l"(READY) : "memory");
  }

  INLINE void await() const {
    asm volatile(
        "{.reg .pred done; .reg .u64 seen;\n"
        "AGAIN: ld.acquire.gpu.global.u64 seen, [%0]; setp.eq.u64 done, seen, %1;\n"
        "@!done bra AGAIN;}" ::"l"(flag()), "l"(READY) : "memory");
    __syncwarp();
    if (lane == 0) *flag() = 0;
  }
};

// Ends a piece. `save` and `merge` are given a thread's place in a handover, and `store` the tile once its sums are whole.
template <class Save, class Merge, class Store>
INLINE void finish_piece(const Schedule& s, const Piece& piece, int warp, int lane, Save save, Merge merge, Store store) {
  if (piece.hands_over(s)) {
    const Handover handover = Handover::to_next(s, warp, lane);
    save(handover.sums());
    return handover.publish();
  }
  if (piece.takes_over()) {
    const Handover handover = Handover::from_earlier(s, warp, lane);
    handover.await();
    merge(handover.sums());
  }
  store(piece.tile(s));
}
