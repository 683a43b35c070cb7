import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.locks.LockSupport;
import java.util.stream.Stream;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.SubscriptionPattern;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.errors.WakeupException;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/** Apache Kafka's own client as a client program; tests/cluster/clients.rs says what that is. */
final class Client {
    public static void main(String[] args) throws ExecutionException, InterruptedException {
        var settings = List.of(args).subList(4, args.length);
        switch (args[0]) {
            case "write" -> write(args[1], args[2], args[3]);
            case "read" -> read(args[1], args[2], args[3], settings);
            case "copy" -> Copier.run(args[1], args[2], args[3], settings);
            default -> throw new IllegalArgumentException(args[0]);
        }
    }

    private static void write(String bootstrap, String topic, String codec)
            throws ExecutionException, InterruptedException {
        Map<String, Object> settings = Map.of("bootstrap.servers", bootstrap, "compression.type", codec);
        try (var producer = new KafkaProducer<>(settings, new StringSerializer(), new StringSerializer())) {
            var sends = input()
                    .map(line -> line.split(" ", 2))
                    .map(parts -> producer.send(new ProducerRecord<>(topic, parts[0], parts[1])))
                    .toList();
            for (var send : sends) {
                send.get();
            }
        }
    }

    private static void read(String bootstrap, String topic, String group, List<String> settings) {
        var consumer = consumer(bootstrap, group, settings);
        // The JVM ends when its hooks do, so this one waits for the halt below.
        Runtime.getRuntime().addShutdownHook(new Thread(() -> {
            consumer.wakeup();
            LockSupport.parkNanos(Duration.ofMinutes(1).toNanos());
        }));
        try (consumer) {
            if (topic.startsWith("^")) {
                consumer.subscribe(new SubscriptionPattern(topic));
            } else {
                consumer.subscribe(List.of(topic));
            }
            while (true) {
                for (var record : consumer.poll(Duration.ofSeconds(1))) {
                    System.out.println(record.key() + " " + record.value());
                }
            }
        } catch (WakeupException stopped) {
            Runtime.getRuntime().halt(0);
        }
    }

    /** Each setting is NAME=VALUE. */
    static KafkaConsumer<String, String> consumer(String bootstrap, String group, List<String> settings) {
        var all = new HashMap<String, Object>(
                Map.of("bootstrap.servers", bootstrap, "group.id", group, "auto.offset.reset", "earliest"));
        settings.stream().map(setting -> setting.split("=", 2)).forEach(parts -> all.put(parts[0], parts[1]));
        return new KafkaConsumer<>(all, new StringDeserializer(), new StringDeserializer());
    }

    static Stream<String> input() {
        return new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8)).lines();
    }
}
