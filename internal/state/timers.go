package state

import (
	"io"
	"net"
)

// A timer takes one of these orders, or none.
const orderStop, orderHurry = "s", "h"

// AnswerAsTimer makes this process known as the timer of a trial. It calls stop when a writer ends that trial,
// which needs no disk, and hurry when it is to undo it now. It tells whoever asks what trouble it has.
func AnswerAsTimer(id string, stop, hurry func(), trouble func() string) (io.Closer, error) {
	listener, err := net.Listen("unix", timerPrefix+id)
	if err != nil {
		return nil, err
	}
	go serve(listener, func(conn net.Conn) {
		if _, ok := trusted(conn.(*net.UnixConn)); !ok {
			return
		}
		order := make([]byte, 1)
		switch n, _ := conn.Read(order); string(order[:n]) {
		case orderStop:
			stop()
		case orderHurry:
			hurry()
		}
		_, _ = io.WriteString(conn, trouble())
	})
	return listener, nil
}

// StopTimers ends the timer of every trial in this network namespace but the named one, and waits until each has heard.
func StopTimers(except string) { callTimers(except, orderStop) }

// HurryTimers has the timers undo their trials now. It does not wait for that.
func HurryTimers() { callTimers("", orderHurry) }

// TimerTrouble says why the timers have not undone their trials. It is empty if none runs.
func TimerTrouble() []string { return callTimers("", "") }

func callTimers(except, order string) (answers []string) {
	timers, _ := findPeers(timerPrefix, timerPrefix+except)
	for _, timer := range timers {
		_, _ = io.WriteString(timer.conn, order)
		_ = timer.conn.CloseWrite()
		answer, _ := io.ReadAll(io.LimitReader(timer.conn, longestAnswer))
		answers = append(answers, string(answer))
		_ = timer.conn.Close()
	}
	return answers
}
