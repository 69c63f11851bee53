// An audio worklet that posts its input as 16-bit samples, ten times a second.

registerProcessor(
  "capture",
  class extends AudioWorkletProcessor {
    samples = [];

    process([[channel = []]]) {
      this.samples.push(...channel);
      if (this.samples.length >= sampleRate / 10) {
        this.port.postMessage(Int16Array.from(this.samples, (value) => 32767 * Math.max(-1, Math.min(1, value))));
        this.samples = [];
      }
      return true;
    }
  },
);
