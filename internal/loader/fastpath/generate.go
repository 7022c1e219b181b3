package fastpath

//go:generate go tool bpf2go -target bpfel -type reception -type via_match -output-stem guard bpf ../../../bpf/guard.c -- -mcpu=v3 -Wall -Werror -I/usr/include/x86_64-linux-gnu -I/usr/include/aarch64-linux-gnu
