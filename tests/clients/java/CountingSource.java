import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.stream.IntStream;
import org.apache.kafka.common.config.ConfigDef;
import org.apache.kafka.connect.data.Schema;
import org.apache.kafka.connect.source.ExactlyOnceSupport;
import org.apache.kafka.connect.source.SourceConnector;
import org.apache.kafka.connect.source.SourceRecord;
import org.apache.kafka.connect.source.SourceTask;

/**
 * A source for Kafka Connect. Each task counts up from its stored offset, into the topic "orders". A key is the task's
 * number, and a value is the count and the worker's process, which tells an aborted record from its replacement.
 */
public final class CountingSource extends SourceConnector {
    @Override
    public String version() {
        return "1";
    }

    @Override
    public ConfigDef config() {
        return new ConfigDef();
    }

    @Override
    public ExactlyOnceSupport exactlyOnceSupport(Map<String, String> settings) {
        return ExactlyOnceSupport.SUPPORTED;
    }

    @Override
    public void start(Map<String, String> settings) {}

    @Override
    public Class<Counter> taskClass() {
        return Counter.class;
    }

    @Override
    public List<Map<String, String>> taskConfigs(int tasks) {
        return IntStream.range(0, tasks).mapToObj(task -> Map.of("counter", String.valueOf(task))).toList();
    }

    @Override
    public void stop() {}

    public static final class Counter extends SourceTask {
        private Map<String, String> partition;
        private long next;

        @Override
        public String version() {
            return "1";
        }

        @Override
        public void start(Map<String, String> settings) {
            partition = Map.of("counter", settings.get("counter"));
            var stored = context.offsetStorageReader().offset(partition);
            next = stored == null ? 0 : (Long) stored.get("next");
        }

        @Override
        public List<SourceRecord> poll() throws InterruptedException {
            Thread.sleep(50);
            var records = new ArrayList<SourceRecord>();
            var text = Schema.STRING_SCHEMA;
            while (records.size() < 3) {
                var value = next++ + " " + ProcessHandle.current().pid();
                var offset = Map.of("next", next);
                records.add(new SourceRecord(partition, offset, "orders", text, partition.get("counter"), text, value));
            }
            return records;
        }

        @Override
        public void stop() {}
    }
}
