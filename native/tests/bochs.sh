#!/usr/bin/env bash
# Runs a static x86-64 program on an emulated Skylake-X, as the only process of a Linux booted for it.
#
# Usage: KERNEL=/boot/vmlinuz-... bochs.sh PROGRAM [ARGUMENT...]
#
# Needs Linux 5.16 or later as KERNEL, Debian's cpio, isolinux, syslinux-common and xorriso, and Bochs 3 configured with
# --enable-x86-64 --enable-avx --enable-evex --enable-amx --with-nogui. BOCHS_CPU names another of its CPU models.
set -euo pipefail
kernel=${KERNEL:?Set KERNEL to a Linux kernel image, such as /boot/vmlinuz-*}
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT

mkdir "$work/root" "$work/disc"
cp "$1" "$work/root/init"
cp "$kernel" "$work/disc/linux"
shift
cd "$work"
cp /usr/lib/ISOLINUX/isolinux.bin /usr/lib/syslinux/modules/bios/ldlinux.c32 disc
echo init | cpio --quiet -o -H newc -D root >disc/initrd
# When init ends, Linux prints its exit status in a panic, and a triple fault then halts the CPU.
# Bochs claims fast short string moves but not fast strings, and on such a CPU Linux's memmove goes wrong.
options="console=ttyS0,115200 earlyprintk=serial,ttyS0,115200 mitigations=off cryptomgr.notests clearcpuid=fsrm"
echo "default linux initrd=initrd $options panic=-1 reboot=triple -- $*" >disc/isolinux.cfg
xorriso -as mkisofs -quiet -o disc.iso -b isolinux.bin -no-emul-boot -boot-load-size 4 -boot-info-table disc 2>/dev/null
cat >bochsrc <<END
cpu: model=${BOCHS_CPU:-corei7_skylake_x}, ips=200000000, reset_on_triple_fault=0
megs: 512
display_library: nogui
ata0-master: type=cdrom, path=disc.iso, status=inserted
boot: cdrom
com1: enabled=1, mode=file, dev=console.txt
log: bochs.log
panic: action=fatal
END
bochs -q -f bochsrc </dev/null >bochs.txt 2>&1 &
emulator=$!
trap 'kill -KILL "$emulator" 2>/dev/null || true; rm -r "$work"' EXIT
until grep -qs 'Kernel panic' console.txt || ! kill -0 "$emulator" 2>/dev/null; do sleep 1; done
sleep 2 # for the rest of that line

if ! grep -qs 'kill init! exitcode=0x00000000' console.txt; then
  tail -n 60 bochs.txt console.txt >&2 && exit 1
fi
grep -v '^\[' console.txt
