// For test/bench only: the fast path's source lookup and the kernel's trie, each with no packet
// to parse. Every run takes the next of `sources`, since repeating one flatters any structure.

#include "ipsets.h"

#define POOL_SIZE 65536

struct trie_key {
	__u32 prefix_bits;
	struct address address;
};

// The benchmark cuts the key to fit IPv4.
struct {
	__uint(type, BPF_MAP_TYPE_LPM_TRIE);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, 1 << 20);
	__uint(key_size, sizeof(struct trie_key));
	__uint(value_size, sizeof(__u32));
} trie SEC(".maps");

volatile const __u8 ip_version;
struct address sources[POOL_SIZE];
__u32 runs, members_found;

static __always_inline struct address next_source(void)
{
	return sources[runs++ % POOL_SIZE];
}

SEC("tc")
int no_lookup(void *ctx)
{
	return next_source().words[0] & 1;
}

SEC("tc")
int in_fast_path(void *ctx)
{
	struct packet packet = {.source = next_source(), .ip_version = ip_version};
	const struct ip_set_mask *mask = ip_sets_of(&packet);
	members_found += mask && mask->words[0];
	return 0;
}

SEC("tc")
int in_trie(void *ctx)
{
	struct trie_key key = {ip_version == 4 ? 32 : 128, next_source()};
	members_found += bpf_map_lookup_elem(&trie, &key) != NULL;
	return 0;
}
