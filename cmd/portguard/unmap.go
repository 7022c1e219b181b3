package main

import (
	"debug/elf"

	"golang.org/x/sys/unix"
)

// unmapStartUpCode lets go of the program's read-only pages. The packages' initialisers touch nearly all of them,
// for every Kubernetes API there is, and a daemon needs few again. Those come back from the page cache.
func unmapStartUpCode() {
	self, err := elf.Open("/proc/self/exe")
	if err != nil {
		return
	}
	defer self.Close()
	for _, segment := range self.Progs {
		// Only a program of this type is where its file says.
		if self.Type == elf.ET_EXEC && segment.Type == elf.PT_LOAD && segment.Flags&elf.PF_W == 0 {
			_, _, _ = unix.Syscall(unix.SYS_MADVISE, uintptr(segment.Vaddr), uintptr(segment.Memsz), unix.MADV_DONTNEED) // It only saves memory.
		}
	}
}
