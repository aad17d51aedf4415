/** dsh also runs on 22.19, but the daemon uses `AsyncDisposableStack`, which requires Node 24. */
const MIN_NODE_MAJOR = 24

exports.MIN_NODE_MAJOR = MIN_NODE_MAJOR
exports.SUPPORTED_RANGE = `${MIN_NODE_MAJOR} or later`

exports.isSupported = (version) => parseInt(version) >= MIN_NODE_MAJOR
