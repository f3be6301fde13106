// Prints what CuTe says about layouts and descriptors, on the host. cute.py builds and reads it.
//   oracle                                  every fact that is fixed at compile time, one a line
//   oracle tile BITS MODE ROWS COLUMNS      the bit address of each element of a swizzled tile
//   oracle scales ROWS SCALES               the byte address of each block scale
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string>

alignas(1024) static char shared_memory[1 << 18];

// CuTe's own conversion works on a device only.
#define cast_smem_ptr_to_uint device_cast_smem_ptr_to_uint
#include <cute/arch/util.hpp>
#undef cast_smem_ptr_to_uint
namespace cute {
inline uint32_t cast_smem_ptr_to_uint(void const* pointer) {
  return static_cast<char const*>(pointer) - shared_memory;
}
}  // namespace cute

#include <cute/tensor.hpp>
#include <cute/atom/mma_atom.hpp>
#include <cute/atom/mma_traits_sm89.hpp>
#include <cute/atom/mma_traits_sm90_gmma_sparse.hpp>
#include <cute/atom/mma_traits_sm100.hpp>
#include <cute/atom/copy_traits_sm100.hpp>
#include <cutlass/detail/sm100_blockscaled_layout.hpp>

using namespace cute;
using UMMA::Major;
using Mode = UMMA::TmemAllocMode;

// A static layout is all in its type's name, which costs the compiler far less than evaluating it.
template <class T>
char const* spelled() { return __PRETTY_FUNCTION__; }
#define SHOW(...) printf("\t%s\n", spelled<__VA_ARGS__>())
#define MEMBER(name, member, ...) printf("%s " #member, name), SHOW(typename __VA_ARGS__::member)

template <class Op>
void mma(char const* name) {
  MEMBER(name, ALayout, MMA_Traits<Op>);
  MEMBER(name, BLayout, MMA_Traits<Op>);
  MEMBER(name, CLayout, MMA_Traits<Op>);
}

template <class Op>
void scaled_mma(char const* name) {
  mma<Op>(name);
  MEMBER(name, SFALayout, MMA_Traits<Op>);
  MEMBER(name, SFBLayout, MMA_Traits<Op>);
}

template <int... I>
void wgmma_accumulators(std::integer_sequence<int, I...>) {
  ((printf("wgmma C %d", 8 * I + 8), SHOW(GMMA::CLayout_64xN<8 * I + 8>)), ...);
}

void fragments() {
  mma<SM80_16x8x8_F32F16F16F32_TN>("mma 16 8 16");
  mma<SM80_16x8x16_F32F16F16F32_TN>("mma 16 16 16");
  mma<SM80_16x8x4_F32TF32TF32F32_TN>("mma 16 4 32");
  mma<SM80_16x8x8_F32TF32TF32F32_TN>("mma 16 8 32");
  mma<SM80_8x8x32_S32S4S4S32_TN>("mma 8 32 4");
  mma<SM80_16x8x32_S32S4S4S32_TN>("mma 16 32 4");
  mma<SM80_16x8x64_S32S4S4S32_TN>("mma 16 64 4");
  mma<SM80_8x8x16_S32S8S8S32_TN>("mma 8 16 8");
  mma<SM80_16x8x16_S32S8S8S32_TN>("mma 16 16 8");
  mma<SM89_16x8x32_F32E4M3E4M3F32_TN>("mma 16 32 8");
  mma<SM80_8x8x4_F64F64F64F64_TN>("mma 8 4 64");
  mma<SM90_16x8x4_F64F64F64F64_TN>("mma 16 4 64");
  mma<SM90_16x8x8_F64F64F64F64_TN>("mma 16 8 64");
  mma<SM90_16x8x16_F64F64F64F64_TN>("mma 16 16 64");
  using namespace SM120::BLOCKSCALED;
  using E2M1 = float_e2m1_t;
  scaled_mma<SM120_16x8x32_TN_VS<E2M1, E2M1, float, float_ue8m0_t, 32>>("scaled 16 32 8");
  scaled_mma<SM120_16x8x64_TN_VS<E2M1, E2M1, float, float_ue4m3_t, 16>>("scaled 16 64 4");
  wgmma_accumulators(std::make_integer_sequence<int, 32>{});
  printf("wgmma A 32"), SHOW(GMMA::ALayout_64x8);
  printf("wgmma A 16"), SHOW(GMMA::ALayout_64x16);
  printf("wgmma A 8"), SHOW(GMMA::ALayout_64x32);
  printf("metadata 32"), SHOW(GMMA::ELayout_64x16);
  printf("metadata 16"), SHOW(GMMA::ELayout_64x32);
  printf("metadata 8"), SHOW(GMMA::ELayout_64x64);
#define MATRICES(count, type, t)                                       \
  MEMBER("ldmatrix " #count " " #t, DstLayout, Copy_Traits<SM75_##type##_LDSM_##t>); \
  MEMBER("stmatrix " #count " " #t, SrcLayout, Copy_Traits<SM90_##type##_STSM_##t>)
  MATRICES(1, U32x1, N), MATRICES(2, U32x2, N), MATRICES(4, U32x4, N);
  MATRICES(1, U16x2, T), MATRICES(2, U16x4, T), MATRICES(4, U16x8, T);
}

template <class Fragment, class Tile>
using TmemLayout = typename decltype(Fragment::make(Shape<Tile, _1, _1>{}))::layout_type;

template <class Fragment, int Rows, int... N>
void tmem(char const* name) {
  ((printf("tmem %s %d", name, N), SHOW(TmemLayout<Fragment, Shape<Int<Rows>, Int<N>>>)), ...);
}

// Two instructions' worth of 4 scales each.
template <int Rows, int Blocks, bool IsA, Mode Allocation>
void tmem_scales(char const* name) {
  using Fragment = UMMA::tmem_sf_frg<float_ue8m0_t, 16, Blocks, IsA, Allocation>;
  using Tile = Shape<Shape<Int<Rows>, Shape<_16, _4>>, _1, _2>;
  printf("tmem scales %s %d", name, Rows);
  SHOW(typename decltype(Fragment::make(Tile{}))::layout_type);
}

void tensor_memory() {
  using namespace UMMA;
  // Where a column is just n, a narrower tile is the start of the widest.
  tmem<tmem_frg_1sm<float>, 64, 256>("D 64 1 32");
  tmem<tmem_frg_1sm<float>, 128, 256>("D 128 1 32");
  tmem<tmem_frg_1sm<half_t>, 128, 256>("D 128 1 16");
  tmem<tmem_frg_2sm<float>, 128, 256>("D 256 2 32");
  tmem<tmem_frg_2sm<half_t>, 64, 96>("D 128 2 16");
  tmem<tmem_frg_2sm<float>, 64, 16, 32, 48, 64, 80, 96, 112, 128, 144, 160, 176, 192, 208, 224, 240,
       256>("D 128 2 32");
  tmem<tmem_frg_ws_1sm<float>, 32, 64, 128, 256>("D 32 ws 32");
  tmem<tmem_frg_ws_1sm<float>, 64, 64, 128, 256>("D 64 ws 32");
  tmem<tmem_frg_ws_1sm<float>, 128, 256>("D 128 ws 32");
  tmem<tmem_frg_1sm<half_t, half_t, Mode::NonInterleaved>, 64, 16>("A 64 1 16");
  tmem<tmem_frg_1sm<half_t, half_t, Mode::NonInterleaved>, 128, 16>("A 128 1 16");
  tmem<tmem_frg_1sm<float, float, Mode::NonInterleaved>, 128, 8>("A 128 1 32");
  tmem<tmem_frg_1sm<int8_t, int8_t, Mode::NonInterleaved>, 128, 32>("A 128 1 8");
  tmem<tmem_frg_2sm<half_t, half_t, Mode::Duplicated>, 64, 16>("A 128 2 16");
  tmem<tmem_frg_2sm<half_t, half_t, Mode::Duplicated>, 128, 16>("A 256 2 16");
  tmem_scales<128, 1, true, Mode::ScaleFactorDuplicated4by1>("whole");
  tmem_scales<256, 2, false, Mode::ScaleFactorDuplicated4by1>("whole");
  tmem_scales<256, 2, false, Mode::ScaleFactorDuplicated2by2>("halved");
  tmem<tmem_e_frg<float>, 128, 16>("metadata 32");
  tmem<tmem_e_frg<half_t>, 128, 32>("metadata 16");
  tmem<tmem_e_frg<uint8_t>, 128, 64>("metadata 8");
#define LOAD(shape, count)                                                                     \
  MEMBER("ld " #shape " " #count, DstLayout, Copy_Traits<SM100_TMEM_LOAD_##shape##count##x>);  \
  MEMBER("ld " #shape " " #count, ValID, Copy_Traits<SM100_TMEM_LOAD_##shape##count##x>);      \
  MEMBER("ld " #shape " " #count, SrcLayout, Copy_Traits<SM100_TMEM_STORE_##shape##count##x>)
#define TO_32(s) LOAD(s, 1), LOAD(s, 2), LOAD(s, 4), LOAD(s, 8), LOAD(s, 16), LOAD(s, 32)
#define TO_128(s) TO_32(s), LOAD(s, 64), LOAD(s, 128)
  TO_128(32dp32b), TO_128(16dp64b), TO_128(16dp32b), TO_32(16dp256b);
  TO_32(16dp128b), LOAD(16dp128b, 64);
}

// The atom of a mode with its contiguous dimension second, as in our tiles.
template <class T, int Code>
auto rows_atom() {
  if constexpr (Code == 0) return UMMA::Layout_K_INTER_Atom<T>{};
  if constexpr (Code == 1) return UMMA::Layout_K_SW32_Atom<T>{};
  if constexpr (Code == 2) return UMMA::Layout_K_SW64_Atom<T>{};
  if constexpr (Code == 3) return UMMA::Layout_K_SW128_Atom<T>{};
  if constexpr (Code == 4) {
    UMMA::Layout_MN_SW128_32B_Atom<T> atom;
    return make_composed_layout(atom.layout_a(), atom.offset(), select<1, 0>(atom.layout_b()));
  }
}

// Every instruction's descriptors for a tile of Rows x RowBytes at address 2048.
template <class T, int Code, Major major, int Rows, int RowBytes>
void descriptors() {
  constexpr int columns = RowBytes / sizeof(T), k = 32 / sizeof(T);
  auto layout = tile_to_shape(rows_atom<T, Code>(), Shape<Int<Rows>, Int<columns>>{});
  auto tile = make_tensor(make_smem_ptr(reinterpret_cast<T*>(shared_memory + 2048)), layout);
  auto operand = [&] {
    if constexpr (major == Major::K) return tile;
    else return make_tensor(tile.data(), select<1, 0>(tile.layout()));
  }();
  auto slice = composition(operand.layout(), make_shape(size<0>(operand), Int<k>{}));
  for (int step = 0; step < size<1>(operand) / k; ++step) {
    auto piece = make_tensor(operand.data() + operand.layout()(0, step * k), slice);
    printf("shared %d %d %d %d %d %d\t", int(8 * sizeof(T)), Code, int(major), Rows, columns, step);
    printf("%lu", UMMA::make_umma_desc<major>(piece).desc_);
    if constexpr (Code < 4) printf(" %lu", GMMA::make_gmma_desc<GMMA::Major(major)>(piece).desc_);
    printf("\n");
  }
}

template <int... Code>
void shared_descriptors() {
  (descriptors<half_t, Code, Major::K, 176, 256>(), ...);
  (descriptors<half_t, Code, Major::MN, 64, 256>(), ...);
  descriptors<half_t, 3, Major::K, 128, 128>();
  descriptors<half_t, 3, Major::MN, 64, 128>();
  descriptors<int8_t, 2, Major::K, 128, 128>();
  descriptors<int8_t, 3, Major::MN, 64, 256>();
  descriptors<float, 4, Major::MN, 32, 256>();
}

template <class T> constexpr char const* type_name = "";
#define NAME(type, name) template <> constexpr char const* type_name<type> = name
using E2M3 = cutlass::detail::float_e2m3_unpacksmem_t;
using E3M2 = cutlass::detail::float_e3m2_unpacksmem_t;
using E2M1 = cutlass::detail::float_e2m1_unpacksmem_t;
NAME(half_t, "float16"); NAME(bfloat16_t, "bfloat16"); NAME(tfloat32_t, "float32");
NAME(float, "float32"); NAME(int32_t, "int32"); NAME(int8_t, "int8"); NAME(uint8_t, "uint8");
NAME(float_e4m3_t, "float8_e4m3fn"); NAME(float_e5m2_t, "float8_e5m2");
NAME(E2M3, "float6_e2m3fn"); NAME(E3M2, "float6_e3m2fn"); NAME(E2M1, "float4_e2m1fn");
NAME(float_e2m1_t, "float4_e2m1fn");
NAME(float_ue8m0_t, "float8_e8m0fnu"); NAME(float_ue4m3_t, "float8_e4m3fn");

// CuTe's builders take everything as template arguments, so each is called once for its types.
// The other fields are then swept through CuTe's own bit-field structure.
template <class Descriptor, class Show>
void sweep(Descriptor base, Show show) {
  for (int m : {32, 64, 128, 256})
    for (int n = 8; n <= 256; n += 8) {
      Descriptor d = base;
      d.m_dim_ = m >> 4, d.n_dim_ = n >> 3;
      show(), printf(" m=%d n=%d\t%u\n", m, n, d.desc_);
    }
}
#define VARY(field, name, value, code)                                \
  {                                                                   \
    auto d = base;                                                    \
    d.field = uint8_t(code);                                          \
    show(), printf(" m=128 n=64 " name "=%d\t%u\n", value, d.desc_);  \
  }
#define VARY_FLAGS                                        \
  VARY(a_major_, "a_mn_major", 1, Major::MN)              \
  VARY(b_major_, "b_mn_major", 1, Major::MN)              \
  VARY(a_negate_, "negate_a", 1, UMMA::ScaleIn::Neg)      \
  VARY(b_negate_, "negate_b", 1, UMMA::ScaleIn::Neg)      \
  VARY(sparse_flag_, "sparse", 1, true)

void dense(UMMA::InstrDescriptor base, char const* kind, char const* a, char const* b,
           char const* d) {
  auto show = [&] { printf("dense kind=%s a=%s b=%s d=%s", kind, a, b, d); };
  sweep(base, show);
  VARY_FLAGS
  VARY(saturate_, "saturate", 1, UMMA::Saturate::True)
  VARY(max_shift_, "max_shift", 8, UMMA::MaxShift::MaxShift8)
  VARY(max_shift_, "max_shift", 16, UMMA::MaxShift::MaxShift16)
  VARY(max_shift_, "max_shift", 32, UMMA::MaxShift::MaxShift32)
  base.sparse_flag_ = true;
  for (int id = 1; id < 4; ++id) VARY(sparse_id2_, "sparse=1 sparsity_selector", id, id)
}

void scaled(UMMA::InstrDescriptorBlockScaled base, char const* kind, char const* a, char const* b,
            char const* scale) {
  auto show = [&] { printf("block-scaled kind=%s a=%s b=%s scale=%s", kind, a, b, scale); };
  sweep(base, show);
  VARY_FLAGS
  for (int id = 1; id < 4; ++id) {
    VARY(a_sf_id_, "a_scale_id", id, id)
    VARY(b_sf_id_, "b_scale_id", id, id)
  }
}

template <class D, class A, class... B>
void dense_row(char const* kind) {
  (dense(UMMA::make_instr_desc<A, B, D, 128, 64, Major::K, Major::K>(), kind, type_name<A>,
         type_name<B>, type_name<D>), ...);
}

template <class S, class A, class... B>
void scaled_row(char const* kind) {
  (scaled(UMMA::make_instr_desc_block_scaled<A, B, float, S, 128, 64, Major::K, Major::K>(), kind,
          type_name<A>, type_name<B>, type_name<S>), ...);
}

template <class... Narrow>
void instruction_descriptors() {
  dense_row<float, half_t, half_t>("f16"), dense_row<half_t, half_t, half_t>("f16");
  dense_row<float, bfloat16_t, bfloat16_t>("f16"), dense_row<float, tfloat32_t, tfloat32_t>("tf32");
  dense_row<int32_t, int8_t, int8_t, uint8_t>("i8");
  dense_row<int32_t, uint8_t, int8_t, uint8_t>("i8");
  (dense_row<float, Narrow, Narrow...>("f8f6f4"), ...);
  (dense_row<half_t, Narrow, Narrow...>("f8f6f4"), ...);
  (scaled_row<float_ue8m0_t, Narrow, Narrow...>("mxf8f6f4"), ...);
  scaled_row<float_ue8m0_t, float_e2m1_t, float_e2m1_t>("mxf4");
  scaled_row<float_ue8m0_t, float_e2m1_t, float_e2m1_t>("mxf4nvf4");
  scaled_row<float_ue4m3_t, float_e2m1_t, float_e2m1_t>("mxf4nvf4");
}

// CuTe swizzles byte addresses, so one tile of bytes serves every element width.
template <int Code>
void tile(int bits, int rows, int columns) {
  auto layout = tile_to_shape(rows_atom<char, Code>(), make_shape(rows, columns * bits / 8));
  auto bytes = make_tensor(make_smem_ptr(+shared_memory), layout);
  for (int row = 0; row < rows; ++row)
    for (int bit = 0; bit < columns * bits; bit += bits)
      printf("%ld ", (&bytes(row, bit / 8) - shared_memory) * 8 + bit % 8);
}

void scales(int rows, int count) {
  using Config = cutlass::detail::Sm1xxBlockScaledConfig<32>;
  auto layout = Config::tile_atom_to_shape_SFA(make_shape(rows, 8, 32 * count));
  for (int row = 0; row < rows; ++row)
    for (int scale = 0; scale < count; ++scale) printf("%d ", int(layout(row, 32 * scale, 0)));
}

int main(int argc, char** argv) {
  auto number = [&](int i) { return atoi(argv[i]); };
  if (argc == 1) {
    fragments(), tensor_memory(), shared_descriptors<0, 1, 2, 3>();
    instruction_descriptors<float_e4m3_t, float_e5m2_t, E2M3, E3M2, E2M1>();
  } else if (argv[1] == std::string("scales")) {
    scales(number(2), number(3));
  } else {
    void (*tiles[])(int, int, int) = {tile<0>, tile<1>, tile<2>, tile<3>, tile<4>};
    tiles[number(3)](number(2), number(4), number(5));
  }
}
