// Workload is every container that the cluster test needs besides portguard.
//
//	workload run          wait, as a pod's sandbox does
//	workload serve        answer HTTP on port 8080
//	workload get URL...   print the status of each answer
//	workload dial ADDR... print for each whether it is open or silent
package main

import (
	"fmt"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"
)

func main() {
	switch os.Args[1] {
	case "get":
		get(os.Args[2:])
		return
	case "dial":
		dial(os.Args[2:])
		return
	case "serve":
		fmt.Println("serving")
		go func() {
			log.Fatal(http.ListenAndServe(":8080", http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
				fmt.Fprint(w, "hello from a pod")
			})))
		}()
	}
	stop := make(chan os.Signal, 1)
	signal.Notify(stop, syscall.SIGTERM)
	<-stop
}

func dial(addresses []string) {
	for _, address := range addresses {
		conn, err := net.DialTimeout("tcp", address, 10*time.Second)
		switch {
		case err == nil:
			conn.Close()
			fmt.Println(address, "open")
		case os.IsTimeout(err):
			fmt.Println(address, "silent")
		default:
			log.Fatal(err)
		}
	}
}

func get(urls []string) {
	client := http.Client{Timeout: 10 * time.Second}
	for _, url := range urls {
		response, err := client.Get(url)
		if err != nil {
			log.Fatal(err)
		}
		response.Body.Close()
		fmt.Println(response.Status)
	}
}
