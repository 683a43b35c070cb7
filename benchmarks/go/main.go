// Commits transactions with franz-go; ../transactions.py says what it takes and prints.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

var (
	brokers, topic                   = strings.Split(os.Args[1], ","), os.Args[2]
	partitions, producers            = number(3), number(4)
	records, value                   = number(5), make([]byte, number(6))
	warmupMilliseconds, milliseconds = number(7), number(8)
)

func main() {
	var started, ended sync.WaitGroup
	var committed atomic.Int64
	var isOver atomic.Bool
	counts := make([]int, producers)
	started.Add(producers)
	for producer := range producers {
		ended.Go(func() {
			id := kgo.TransactionalID(fmt.Sprint(topic, "-", producer))
			client, err := kgo.NewClient(kgo.SeedBrokers(brokers...), id, kgo.RecordPartitioner(kgo.ManualPartitioner()),
				kgo.ProducerBatchCompression(kgo.NoCompression()))
			check(err)
			defer client.Close()
			for !isOver.Load() {
				transact(client, producer, counts[producer])
				committed.Add(1)
				if counts[producer]++; counts[producer] == 1 {
					started.Done()
				}
			}
		})
	}
	started.Wait()
	origin := time.Now()
	for _, pause := range []int{warmupMilliseconds, milliseconds} {
		time.Sleep(time.Duration(pause) * time.Millisecond)
		fmt.Println(time.Since(origin).Nanoseconds(), committed.Load())
	}
	isOver.Store(true)
	ended.Wait()
	for _, count := range counts {
		fmt.Println(count)
	}
}

func transact(client *kgo.Client, producer, serial int) {
	ctx, key := context.Background(), fmt.Append(nil, producer, " ", serial)
	check(client.BeginTransaction())
	for index := range records {
		partition := int32((producer + serial + index) % partitions)
		record := &kgo.Record{Topic: topic, Partition: partition, Key: key, Value: value}
		client.Produce(ctx, record, func(_ *kgo.Record, err error) { check(err) })
	}
	check(client.Flush(ctx))
	check(client.EndTransaction(ctx, kgo.TryCommit))
}

func number(argument int) int {
	parsed, err := strconv.Atoi(os.Args[argument])
	check(err)
	return parsed
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
