// Command etcd is etcd itself, built for the tests against a real API server.
// Debian 12 and conda-forge ship 3.4, on which the API server cannot stream lists.
package main

import (
	"os"

	"go.etcd.io/etcd/server/v3/etcdmain"
)

func main() { etcdmain.Main(os.Args) }
