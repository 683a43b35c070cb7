// franz-go as a client program; tests/cluster/clients.rs says what that is.
package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

var codecs = map[string]kgo.CompressionCodec{
	"none":   kgo.NoCompression(),
	"gzip":   kgo.GzipCompression(),
	"snappy": kgo.SnappyCompression(),
	"lz4":    kgo.Lz4Compression(),
	"zstd":   kgo.ZstdCompression(),
}

func main() {
	options := []kgo.Opt{
		kgo.WithLogger(kgo.BasicLogger(os.Stderr, kgo.LogLevelInfo, nil)),
		kgo.SeedBrokers(strings.Split(os.Args[2], ",")...),
	}
	for _, setting := range os.Args[5:] {
		options = append(options, option(setting))
	}
	actions := map[string]func(options []kgo.Opt, topic, last string) error{"write": write, "read": read, "copy": copier}
	if err := actions[os.Args[1]](options, os.Args[3], os.Args[4]); err != nil {
		log.Fatal(err)
	}
}

// What franz-go has in place of one of Kafka's settings.
func option(setting string) kgo.Opt {
	if setting == "group.protocol=consumer" {
		return kgo.ServerSideBalancer()
	}
	if instance, found := strings.CutPrefix(setting, "group.instance.id="); found {
		return kgo.InstanceID(instance)
	}
	panic(setting)
}

func write(options []kgo.Opt, topic, codec string) error {
	options = append(options, kgo.DefaultProduceTopic(topic), kgo.ProducerBatchCompression(codecs[codec]))
	client, err := kgo.NewClient(options...)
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

func read(options []kgo.Opt, topic, group string) error {
	if strings.HasPrefix(topic, "^") {
		options = append(options, kgo.ConsumeRegex())
	}
	client, err := kgo.NewClient(append(options, kgo.ConsumerGroup(group), kgo.ConsumeTopics(topic))...)
	if err != nil {
		return err
	}
	defer client.Close()

	running, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	for {
		fetches := client.PollFetches(running)
		if running.Err() != nil {
			return leave(client, group)
		}
		if err := fetches.Err(); err != nil {
			return err
		}
		fetches.EachRecord(func(record *kgo.Record) { fmt.Printf("%s %s\n", record.Key, record.Value) })
	}
}

// On the consumer protocol, a static member of franz-go leaves without its instance id, which Kafka refuses too.
func leave(client *kgo.Client, group string) error {
	request := kmsg.NewPtrConsumerGroupHeartbeatRequest()
	request.Group, request.MemberEpoch = group, -2
	request.MemberID, _ = client.GroupMetadata()
	instance := client.OptValue(kgo.InstanceID).(string)
	if err := client.LeaveGroupContext(context.Background()); instance == "" || !errors.Is(err, kerr.InvalidRequest) {
		return err
	}
	request.InstanceID = &instance
	response, err := request.RequestWith(context.Background(), client)
	if err != nil {
		return err
	}
	return kerr.ErrorForCode(response.ErrorCode)
}
