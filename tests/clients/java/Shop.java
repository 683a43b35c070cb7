import java.time.Duration;
import java.util.Map;
import java.util.Properties;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.KeyValue;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.Topology;
import org.apache.kafka.streams.kstream.JoinWindows;
import org.apache.kafka.streams.kstream.KStream;
import org.apache.kafka.streams.kstream.TimeWindows;

/**
 * The Kafka Streams application of tests/cluster/streams.rs, which says what it computes. Takes the brokers and a
 * folder for its state, and prints each state that it enters.
 */
final class Shop {
    /** No record is ever too late, so the results depend on the input alone. */
    private static final Duration GRACE = Duration.ofDays(1);

    public static void main(String[] args) {
        var settings = new Properties();
        settings.putAll(Map.of(
                "application.id", "shop",
                "bootstrap.servers", args[0],
                "state.dir", args[1],
                "processing.guarantee", "exactly_once_v2",
                "default.key.serde", Serdes.StringSerde.class,
                "default.value.serde", Serdes.StringSerde.class));
        // Every update of a total is written, so that one that is missing or repeated shows.
        settings.put("statestore.cache.max.bytes", 0);
        // A kill should find records in an open transaction.
        settings.putAll(Map.of("commit.interval.ms", 500, "linger.ms", 5));
        // Tasks leave a dead instance soon, and go back to it at once however much it must restore.
        settings.putAll(Map.of("session.timeout.ms", 6000, "heartbeat.interval.ms", 1000));
        settings.put("acceptable.recovery.lag", Long.MAX_VALUE);

        var streams = new KafkaStreams(topology(), settings);
        streams.setStateListener((state, before) -> System.out.println(state));
        streams.setUncaughtExceptionHandler(error -> {
            error.printStackTrace();
            Runtime.getRuntime().halt(1);
            return null;
        });
        Runtime.getRuntime().addShutdownHook(new Thread(() -> {
            streams.close();
            Runtime.getRuntime().halt(0);
        }));
        streams.start();
    }

    private static Topology topology() {
        var builder = new StreamsBuilder();
        KStream<String, String> events = builder.stream("orders");
        var sales = events.filter((order, event) -> event.startsWith("customer"))
                .join(
                        events.filter((order, event) -> !event.startsWith("customer")),
                        (customer, cents) -> customer + " " + cents,
                        JoinWindows.ofTimeDifferenceAndGrace(Duration.ofSeconds(1), GRACE));
        sales.to("sales");
        sales.map((order, sale) -> KeyValue.pair(word(sale, 0), word(sale, 1)))
                .groupByKey()
                .windowedBy(TimeWindows.ofSizeAndGrace(Duration.ofSeconds(5), GRACE))
                .aggregate(() -> "0 0", (customer, cents, total) -> add(total, Long.parseLong(cents)))
                .toStream((customer, total) -> customer.key() + "@" + customer.window().start())
                .to("totals");
        return builder.build();
    }

    private static String add(String total, long cents) {
        return (Long.parseLong(word(total, 0)) + 1) + " " + (Long.parseLong(word(total, 1)) + cents);
    }

    private static String word(String text, int index) {
        return text.split(" ")[index];
    }
}
