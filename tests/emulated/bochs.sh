#!/bin/bash
# Usage: bochs.sh FOLDER PROGRAM [ARGUMENT...]
# Runs a Linux program on Bochs's Cannon Lake, which has AVX-512, by booting Debian's kernel with the
# program in its initramfs. FLEXATTN_* variables reach it. Its output and status become ours.
# Bochs 2.7 rounds a tie away from zero when it converts to f16, so a test of f16 bits can fail.

# shellcheck source=tests/emulated/common.sh
source "$(dirname "$0")/common.sh"
need bochs

mkdir -p "$1"
folder=$(realpath "$1")
program=$(realpath "$2")
shift 2
unpack amd64 "$folder/guest" linux-image-cloud-amd64 busybox-static

cd "$folder"
rm -rf initramfs cd ./*.log
mkdir initramfs cd
cp guest/bin/busybox initramfs/
cp "$program" initramfs/program
ldd "$program" | grep -o '/[^ ]*' | xargs cp --dereference --parents --target-directory=initramfs
cat >initramfs/init <<END
#!/busybox sh
$(export -p | sed -n 's/^declare -x FLEXATTN_/export FLEXATTN_/p')
/busybox mkdir -p /dev && /busybox mount -t devtmpfs none /dev
exec >/dev/ttyS1 2>&1
/busybox stty -F /dev/ttyS1 115200 -onlcr
LD_LIBRARY_PATH=/lib/x86_64-linux-gnu /program ${*@Q}
echo "exit status \$?"
/busybox sleep 1
/busybox reboot -f
END
chmod +x initramfs/init
(cd initramfs && find . | cpio --quiet -o -H newc) >cd/initrd

# Bochs 2.7 misreports the XSAVE areas of these features, on which Linux would turn AVX off.
kernel_options=("console=ttyS0,115200" quiet "clearcpuid=xsavec,xsaves,pku"
  reboot=triple panic=-1 mitigations=off nokaslr cryptomgr.notests init_on_alloc=0)
cp guest/boot/vmlinuz-* cd/linux
cp /usr/lib/ISOLINUX/isolinux.bin /usr/lib/syslinux/modules/bios/ldlinux.c32 cd/
echo "default /linux initrd=/initrd ${kernel_options[*]}" >cd/isolinux.cfg
xorriso -as mkisofs -quiet -o boot.iso -b isolinux.bin -no-emul-boot -boot-load-size 4 \
  -boot-info-table cd 2>xorriso.log

cat >bochsrc <<END
cpu: model=corei3_cnl, ips=100000000, reset_on_triple_fault=0
memory: guest=256, host=256
romimage: file=/usr/share/bochs/BIOS-bochs-latest, options=fastboot
vgaromimage: file=/usr/share/bochs/VGABIOS-lgpl-latest
display_library: term
sound: driver=dummy
speaker: enabled=0
ata0-master: type=cdrom, path=boot.iso, status=inserted
boot: cdrom
com1: enabled=1, mode=file, dev=kernel.log
com2: enabled=1, mode=file, dev=program.log
log: bochs.log
panic: action=fatal
END
# Debian's Bochs starts in its debugger, and returns to it when the guest reboots.
printf 'continue\nquit\n' >debugger
TERM=dumb timeout --signal=KILL "${BOCHS_TIMEOUT:-1800}" bochs-bin -q -f bochsrc -rc debugger \
  </dev/null >screen.log 2>&1 || true

touch program.log
cat program.log
if ! grep -q '^exit status ' program.log; then
  echo "The guest did not finish. See the logs in $folder." >&2
  exit 1
fi
grep -qx 'exit status 0' program.log
