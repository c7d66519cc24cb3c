#pragma once

// AVX512_BF16 for a CPU that has only AVX-512, as Debian's Bochs does. avx512.sh brings this into
// every file of its build. An assembler macro hides the instruction of the same name, so the
// library's own source, inline assembly and feature detection run unchanged.
//
// The macros follow Intel's manual bit for bit, for unmasked 512-bit operands. They keep every
// other register, by way of a thread-local spill area that only an executable can address so.

asm(R"(
  .pushsection .tbss, "awT", @nobits
  .irp slot, first, second, result, zmm0, zmm1, zmm2, word
    soft_\slot: .zero 64
  .endr
  .section .rodata
    soft_one: .long 1
    soft_almost_half: .long 0x7FFF
    soft_high_half: .long 0xFFFF0000
    soft_sign: .long 0x80000000
    soft_exponent: .long 0x7F800000
    soft_quiet: .long 0x00400000
    soft_nearest_without_subnormals: .long 0x9FC0
  .popsection

  # Runs `body`, which may use zmm0 to zmm2, on the operands' copies in the spill area.
  .macro soft_run body, second, first, result
    vmovups \result, %fs:soft_result@tpoff
    vmovups \first, %fs:soft_first@tpoff
    vpternlogd $0xAA, \second, \first, \result  # A move that can also broadcast.
    vmovups \result, %fs:soft_second@tpoff
    .irp n, 0, 1, 2
      vmovups %zmm\n, %fs:soft_zmm\n@tpoff
    .endr
    \body
    .irp n, 0, 1, 2
      vmovups %fs:soft_zmm\n@tpoff, %zmm\n
    .endr
    vmovups %fs:soft_result@tpoff, \result
  .endm

  # The commas of an address such as (%rax,%rbx,4) split it into several arguments.
  .macro soft_operands body, a, b, c, d, e
    .ifnb \e
      soft_run \body, "\a,\b,\c", \d, \e
    .else
      .ifnb \d
        soft_run \body, "\a,\b", \c, \d
      .else
        soft_run \body, \a, \b, \c
      .endif
    .endif
  .endm

  # Two fused multiply-adds: the odd elements, then the even ones.
  .macro soft_dot
    vstmxcsr %fs:soft_word@tpoff
    vldmxcsr soft_nearest_without_subnormals(%rip)
    vpbroadcastd soft_high_half(%rip), %zmm2
    vpandd %fs:soft_first@tpoff, %zmm2, %zmm1
    vpandd %fs:soft_second@tpoff, %zmm2, %zmm2
    vmovups %fs:soft_result@tpoff, %zmm0
    vfmadd231ps %zmm1, %zmm2, %zmm0
    vpslld $16, %fs:soft_first@tpoff, %zmm1
    vpslld $16, %fs:soft_second@tpoff, %zmm2
    vfmadd231ps %zmm1, %zmm2, %zmm0
    vmovups %zmm0, %fs:soft_result@tpoff
    vldmxcsr %fs:soft_word@tpoff
  .endm

  # Rounds to nearest even. Subnormals become zeros, and NaNs quiet.
  .macro soft_round source, offset
    vmovups %fs:soft_\source@tpoff, %zmm0
    vpsrld $16, %zmm0, %zmm1
    vpandd soft_one(%rip){1to16}, %zmm1, %zmm1
    vpaddd soft_almost_half(%rip){1to16}, %zmm1, %zmm1
    vpaddd %zmm0, %zmm1, %zmm1
    vptestnmd soft_exponent(%rip){1to16}, %zmm0, %k1
    vpandd soft_sign(%rip){1to16}, %zmm0, %zmm1{%k1}
    vcmpunordps %zmm0, %zmm0, %k1
    vpord soft_quiet(%rip){1to16}, %zmm0, %zmm1{%k1}
    vpsrld $16, %zmm1, %zmm1
    vpmovdw %zmm1, %fs:soft_result@tpoff+\offset
  .endm

  .macro soft_convert
    kmovq %k1, %fs:soft_word@tpoff
    soft_round second, 0
    soft_round first, 32
    kmovq %fs:soft_word@tpoff, %k1
  .endm

  .macro vdpbf16ps operands:vararg
    soft_operands soft_dot, \operands
  .endm

  .macro vcvtne2ps2bf16 operands:vararg
    soft_operands soft_convert, \operands
  .endm
)");

// How the library looks for the extension.
#define __builtin_cpu_supports(feature) \
  (__builtin_strcmp(feature, "avx512bf16") == 0 || __builtin_cpu_supports(feature))
// It would pass the extension over on an Intel CPU.
#define __builtin_cpu_is(vendor) false
