// franz-go as a client program; tests/cluster/clients.rs says what that is.
package main

import (
	"bufio"
	"context"
	"fmt"
	"log"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/twmb/franz-go/pkg/kgo"
)

var codecs = map[string]kgo.CompressionCodec{
	"none":   kgo.NoCompression(),
	"gzip":   kgo.GzipCompression(),
	"snappy": kgo.SnappyCompression(),
	"lz4":    kgo.Lz4Compression(),
	"zstd":   kgo.ZstdCompression(),
}

func main() {
	action := map[string]func(bootstrap, topic, last string) error{"write": write, "read": read}[os.Args[1]]
	if err := action(os.Args[2], os.Args[3], os.Args[4]); err != nil {
		log.Fatal(err)
	}
}

func connect(bootstrap string, options ...kgo.Opt) (*kgo.Client, error) {
	logger := kgo.WithLogger(kgo.BasicLogger(os.Stderr, kgo.LogLevelInfo, nil))
	return kgo.NewClient(append(options, logger, kgo.SeedBrokers(strings.Split(bootstrap, ",")...))...)
}

func write(bootstrap, topic, codec string) error {
	client, err := connect(bootstrap, kgo.DefaultProduceTopic(topic), kgo.ProducerBatchCompression(codecs[codec]))
	if err != nil {
		return err
	}
	defer client.Close()

	var records []*kgo.Record
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		key, value, _ := strings.Cut(lines.Text(), " ")
		records = append(records, kgo.KeyStringRecord(key, value))
	}
	return client.ProduceSync(context.Background(), records...).FirstErr()
}

func read(bootstrap, topic, group string) error {
	client, err := connect(bootstrap, kgo.ConsumerGroup(group), kgo.ConsumeTopics(topic))
	if err != nil {
		return err
	}
	defer client.Close()

	running, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	for {
		fetches := client.PollFetches(running)
		if running.Err() != nil {
			return nil
		}
		if err := fetches.Err(); err != nil {
			return err
		}
		fetches.EachRecord(func(record *kgo.Record) { fmt.Printf("%s %s\n", record.Key, record.Value) })
	}
}
