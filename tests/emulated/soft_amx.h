#pragma once

// AMX for a CPU that has only AVX-512, by the method of soft_bf16.h and with its spill area.
//
// Tiles are whole, as the library configures them, and lie in thread-local memory. An instruction
// on tiles that are not configured is invalid, as on the hardware. The macros change the flags,
// which GCC expects of any inline assembly on x86.

#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "soft_bf16.h"

asm(R"(
  # The object files share one copy.
  .pushsection .tbss.soft_tiles, "awTG", @nobits, soft_tiles, comdat
    .weak soft_tiles
    soft_tiles: .zero 8 * 1024
    .irp slot, configured, address, pitch, rax, rcx, zmm3, zmm4
      .weak soft_\slot
      soft_\slot: .zero 64
    .endr
  .popsection

  # Sets the symbol `name` to the offset of a tile in soft_tiles.
  .macro soft_find name, tile
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7
      .ifc \tile, %tmm\n
        .set \name, \n * 1024
      .endif
    .endr
  .endm

  # Between these two, rax, rcx and zmm0 to zmm4 are free.
  .macro soft_enter
    cmpb $0, %fs:soft_configured@tpoff
    jne .Lsoft_configured\@
    ud2
  .Lsoft_configured\@:
    mov %rax, %fs:soft_rax@tpoff
    mov %rcx, %fs:soft_rcx@tpoff
    .irp n, 0, 1, 2, 3, 4
      vmovups %zmm\n, %fs:soft_zmm\n@tpoff
    .endr
  .endm

  .macro soft_leave
    mov %fs:soft_rax@tpoff, %rax
    mov %fs:soft_rcx@tpoff, %rcx
    .irp n, 0, 1, 2, 3, 4
      vmovups %fs:soft_zmm\n@tpoff, %zmm\n
    .endr
  .endm

  # Ends a loop at `label`, which rcx counts through a tile's rows.
  .macro soft_next_row label
    add $64, %ecx
    cmp $1024, %ecx
    jne \label
  .endm

  # Copies rows between a tile and memory. `base` has the address's opening bracket, and `scale` the
  # closing one.
  .macro soft_copy stores, tile, base, index, scale
    soft_find .Lsoft_tile, \tile
    soft_enter
    lea \base), %rax
    mov %rax, %fs:soft_address@tpoff
    mov %fs:soft_rax@tpoff, %rax
    lea \base,\index,\scale, %rax
    sub %fs:soft_address@tpoff, %rax
    mov %rax, %fs:soft_pitch@tpoff
    mov %fs:soft_address@tpoff, %rax
    xor %ecx, %ecx
  .Lsoft_row\@:
    .if \stores
      vmovups %fs:soft_tiles@tpoff+.Lsoft_tile(%rcx), %zmm0
      vmovups %zmm0, (%rax)
    .else
      vmovups (%rax), %zmm0
      vmovups %zmm0, %fs:soft_tiles@tpoff+.Lsoft_tile(%rcx)
    .endif
    add %fs:soft_pitch@tpoff, %rax
    soft_next_row .Lsoft_row\@
    soft_leave
  .endm

  .irp name, tileloadd, tileloaddt1
    .macro \name base, index, scale, tile
      soft_copy 0, \tile, "\base", \index, \scale
    .endm
  .endr

  .macro tilestored tile, base, index, scale
    soft_copy 1, \tile, "\base", \index, \scale
  .endm

  .macro tilezero tile
    soft_find .Lsoft_tile, \tile
    soft_enter
    vpxord %zmm0, %zmm0, %zmm0
    xor %ecx, %ecx
  .Lsoft_row\@:
    vmovups %zmm0, %fs:soft_tiles@tpoff+.Lsoft_tile(%rcx)
    soft_next_row .Lsoft_row\@
    soft_leave
  .endm

  # The even and the odd elements are summed apart, then together, and then into the total.
  .macro tdpbf16ps b, a, sums
    soft_find .Lsoft_a, \a
    soft_find .Lsoft_b, \b
    soft_find .Lsoft_tile, \sums
    soft_enter
    vstmxcsr %fs:soft_word@tpoff
    vldmxcsr soft_nearest_without_subnormals(%rip)
    vpbroadcastd soft_high_half(%rip), %zmm4
    xor %ecx, %ecx
  .Lsoft_row\@:
    vpxord %zmm0, %zmm0, %zmm0
    vpxord %zmm1, %zmm1, %zmm1
    xor %eax, %eax
  .Lsoft_pair\@:
    vpslld $16, %fs:soft_tiles@tpoff+.Lsoft_a(%rcx,%rax){1to16}, %zmm2
    shl $4, %eax
    vpslld $16, %fs:soft_tiles@tpoff+.Lsoft_b(%rax), %zmm3
    vfmadd231ps %zmm2, %zmm3, %zmm0
    vpandd %fs:soft_tiles@tpoff+.Lsoft_b(%rax), %zmm4, %zmm3
    shr $4, %eax
    vpandd %fs:soft_tiles@tpoff+.Lsoft_a(%rcx,%rax){1to16}, %zmm4, %zmm2
    vfmadd231ps %zmm2, %zmm3, %zmm1
    add $4, %eax
    cmp $64, %eax
    jne .Lsoft_pair\@
    vaddps %zmm0, %zmm1, %zmm0
    vaddps %fs:soft_tiles@tpoff+.Lsoft_tile(%rcx), %zmm0, %zmm0
    vmovups %zmm0, %fs:soft_tiles@tpoff+.Lsoft_tile(%rcx)
    soft_next_row .Lsoft_row\@
    vldmxcsr %fs:soft_word@tpoff
    soft_leave
  .endm

  .macro ldtilecfg shapes:vararg
    movb $1, %fs:soft_configured@tpoff
  .endm

  .macro tilerelease
    movb $0, %fs:soft_configured@tpoff
  .endm
)");

// How the library looks for AMX, and asks Linux for it.
#define __get_cpuid_count(leaf, subleaf, eax, ebx, ecx, edx) \
  (__get_cpuid_count(leaf, subleaf, eax, ebx, ecx, edx), *(edx) = ~0U)
#define syscall(number, ...) \
  ((number) == SYS_arch_prctl ? 0 : syscall(number __VA_OPT__(, ) __VA_ARGS__))
