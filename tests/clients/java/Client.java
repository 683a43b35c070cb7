import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.locks.LockSupport;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.errors.WakeupException;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/** Apache Kafka's own client as a client program; tests/cluster/clients.rs says what that is. */
final class Client {
    public static void main(String[] args) throws ExecutionException, InterruptedException {
        switch (args[0]) {
            case "write" -> write(args[1], args[2], args[3]);
            case "read" -> read(args[1], args[2], args[3]);
            default -> throw new IllegalArgumentException(args[0]);
        }
    }

    private static void write(String bootstrap, String topic, String codec)
            throws ExecutionException, InterruptedException {
        Map<String, Object> settings = Map.of("bootstrap.servers", bootstrap, "compression.type", codec);
        var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        try (var producer = new KafkaProducer<>(settings, new StringSerializer(), new StringSerializer())) {
            var sends = input.lines()
                    .map(line -> line.split(" ", 2))
                    .map(parts -> producer.send(new ProducerRecord<>(topic, parts[0], parts[1])))
                    .toList();
            for (var send : sends) {
                send.get();
            }
        }
    }

    private static void read(String bootstrap, String topic, String group) {
        Map<String, Object> settings =
                Map.of("bootstrap.servers", bootstrap, "group.id", group, "auto.offset.reset", "earliest");
        var consumer = new KafkaConsumer<>(settings, new StringDeserializer(), new StringDeserializer());
        // The JVM ends when its hooks do, so this one waits for the halt below.
        Runtime.getRuntime().addShutdownHook(new Thread(() -> {
            consumer.wakeup();
            LockSupport.parkNanos(Duration.ofMinutes(1).toNanos());
        }));
        try (consumer) {
            consumer.subscribe(List.of(topic));
            while (true) {
                for (var record : consumer.poll(Duration.ofSeconds(1))) {
                    System.out.println(record.key() + " " + record.value());
                }
            }
        } catch (WakeupException stopped) {
            Runtime.getRuntime().halt(0);
        }
    }
}
