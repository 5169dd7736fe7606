# Print an optspec for argparse to handle cmd's options that are independent of any subcommand.
function __fish_safestr_global_optspecs
    string join \n h/help V/version
end

function __fish_safestr_needs_command
    # Figure out if the current invocation already has a command.
    set -l cmd (commandline -opc)
    set -e cmd[1]
    argparse -s (__fish_safestr_global_optspecs) -- $cmd 2>/dev/null
    or return
    if set -q argv[1]
        # Also print the command, so this can be used to figure out what it is.
        echo $argv[1]
        return 1
    end
    return 0
end

function __fish_safestr_using_subcommand
    set -l cmd (__fish_safestr_needs_command)
    test -z "$cmd"
    and return 1
    contains -- $cmd[1] $argv
end

complete -c safestr -n "__fish_safestr_needs_command" -s h -l help -d 'Print help'
complete -c safestr -n "__fish_safestr_needs_command" -s V -l version -d 'Print version'
complete -c safestr -n "__fish_safestr_needs_command" -f -a "audit" -d 'Report which keys have no TTL and where the memory is; needs no module, and only reads'
complete -c safestr -n "__fish_safestr_needs_command" -f -a "sweep" -d 'Give TTLs to the keys that lack one, after a preview; needs no module'
complete -c safestr -n "__fish_safestr_needs_command" -f -a "undo" -d 'Revert the TTLs that sweeps and rules gave, on every shard'
complete -c safestr -n "__fish_safestr_needs_command" -f -a "check" -d 'Parse a file of rules, and report the line of the first error'
complete -c safestr -n "__fish_safestr_needs_command" -f -a "diff" -d 'Show how each node\'s rules differ from a file'
complete -c safestr -n "__fish_safestr_needs_command" -f -a "apply" -d 'Load a file of rules on every primary, and confirm it on every node'
complete -c safestr -n "__fish_safestr_needs_command" -f -a "status" -d 'Show each node\'s state, and the rules\' counters and the violations of all nodes'
complete -c safestr -n "__fish_safestr_needs_command" -f -a "help" -d 'Print this message or the help of the given subcommand(s)'
complete -c safestr -n "__fish_safestr_using_subcommand audit" -l rules -d 'Preview these rules in place of the server\'s; nothing is installed' -r -F
complete -c safestr -n "__fish_safestr_using_subcommand audit" -l match -d 'Report only on the keys that match this glob' -r
complete -c safestr -n "__fish_safestr_using_subcommand audit" -l db -d 'Report only on this database' -r
complete -c safestr -n "__fish_safestr_using_subcommand audit" -l html -d 'Write one self-contained page, with the ids in key names masked' -r -F
complete -c safestr -n "__fish_safestr_using_subcommand audit" -l top -d 'List this many shapes; with --json the default is all' -r
complete -c safestr -n "__fish_safestr_using_subcommand audit" -l emit-rules -d 'Write a rules file: audit for each leak, exempt for each keep' -r -F
complete -c safestr -n "__fish_safestr_using_subcommand audit" -l baseline -d 'Show the growth since this earlier --json report' -r -F
complete -c safestr -n "__fish_safestr_using_subcommand audit" -l fail-on -d 'Exit with 1 if there is a leak, or if keys without a TTL have grown' -r -f -a "leak\t''
growth\t''"
complete -c safestr -n "__fish_safestr_using_subcommand audit" -l rate -d 'Read at most this many keys a second, over all shards' -r
complete -c safestr -n "__fish_safestr_using_subcommand audit" -l cacert -d 'Trust this CA or self-signed certificate instead of the system\'s CAs (PEM)' -r -F
complete -c safestr -n "__fish_safestr_using_subcommand audit" -l cert -d 'Show this client certificate (PEM)' -r -F
complete -c safestr -n "__fish_safestr_using_subcommand audit" -l key -d 'The private key of --cert (PEM)' -r -F
complete -c safestr -n "__fish_safestr_using_subcommand audit" -l timeout -d 'Fail if a server sends no reply for this long' -r
complete -c safestr -n "__fish_safestr_using_subcommand audit" -l redis-server -d 'Measure sizes by loading each file into this server, no older than the one that wrote it' -r -F
complete -c safestr -n "__fish_safestr_using_subcommand audit" -l max-memory -d 'Fail if that server uses more memory [default: 80% of what is available]' -r
complete -c safestr -n "__fish_safestr_using_subcommand audit" -l json -d 'Print JSON, with the field names of SAFE.AUDIT'
complete -c safestr -n "__fish_safestr_using_subcommand audit" -l node-only -d 'Connect to this server only, not to its replicas or the rest of its cluster'
complete -c safestr -n "__fish_safestr_using_subcommand audit" -l insecure -d 'Accept any server certificate'
complete -c safestr -n "__fish_safestr_using_subcommand audit" -s h -l help -d 'Print help'
complete -c safestr -n "__fish_safestr_using_subcommand sweep" -l max-changes -d 'Refuse a sweep that would change more keys than this' -r
complete -c safestr -n "__fish_safestr_using_subcommand sweep" -l min-idle -d 'Leave keys that were used within this time, such as 7d' -r
complete -c safestr -n "__fish_safestr_using_subcommand sweep" -l rate -d 'Read at most this many keys a second, over all shards' -r
complete -c safestr -n "__fish_safestr_using_subcommand sweep" -l journal -d 'The directory of the tool\'s undo journal [default: ~/.local/state/safestr]' -r -F
complete -c safestr -n "__fish_safestr_using_subcommand sweep" -l backup -d 'First save each key\'s value here, so that undo can restore keys that have expired' -r -F
complete -c safestr -n "__fish_safestr_using_subcommand sweep" -l cacert -d 'Trust this CA or self-signed certificate instead of the system\'s CAs (PEM)' -r -F
complete -c safestr -n "__fish_safestr_using_subcommand sweep" -l cert -d 'Show this client certificate (PEM)' -r -F
complete -c safestr -n "__fish_safestr_using_subcommand sweep" -l key -d 'The private key of --cert (PEM)' -r -F
complete -c safestr -n "__fish_safestr_using_subcommand sweep" -l timeout -d 'Fail if a server sends no reply for this long' -r
complete -c safestr -n "__fish_safestr_using_subcommand sweep" -l dry-run -d 'Print the preview, and change nothing'
complete -c safestr -n "__fish_safestr_using_subcommand sweep" -l yes -d 'Do not ask before changing keys'
complete -c safestr -n "__fish_safestr_using_subcommand sweep" -l force -d 'Sweep even keys whose advice is keep, or that the preview cannot check'
complete -c safestr -n "__fish_safestr_using_subcommand sweep" -l json -d 'Print the result as JSON'
complete -c safestr -n "__fish_safestr_using_subcommand sweep" -l node-only -d 'Connect to this server only, not to its replicas or the rest of its cluster'
complete -c safestr -n "__fish_safestr_using_subcommand sweep" -l insecure -d 'Accept any server certificate'
complete -c safestr -n "__fish_safestr_using_subcommand sweep" -s h -l help -d 'Print help'
complete -c safestr -n "__fish_safestr_using_subcommand undo" -l match -d 'Restore the keys that match this glob' -r
complete -c safestr -n "__fish_safestr_using_subcommand undo" -l db -d 'Restore keys only in this database' -r
complete -c safestr -n "__fish_safestr_using_subcommand undo" -l journal -d 'The directory of the tool\'s undo journal [default: ~/.local/state/safestr]' -r -F
complete -c safestr -n "__fish_safestr_using_subcommand undo" -l backup -d 'Also restore expired keys from this file of sweep --backup' -r -F
complete -c safestr -n "__fish_safestr_using_subcommand undo" -l cacert -d 'Trust this CA or self-signed certificate instead of the system\'s CAs (PEM)' -r -F
complete -c safestr -n "__fish_safestr_using_subcommand undo" -l cert -d 'Show this client certificate (PEM)' -r -F
complete -c safestr -n "__fish_safestr_using_subcommand undo" -l key -d 'The private key of --cert (PEM)' -r -F
complete -c safestr -n "__fish_safestr_using_subcommand undo" -l timeout -d 'Fail if a server sends no reply for this long' -r
complete -c safestr -n "__fish_safestr_using_subcommand undo" -l dry-run -d 'Count the keys, and change nothing'
complete -c safestr -n "__fish_safestr_using_subcommand undo" -l yes -d 'Do not ask before changing keys'
complete -c safestr -n "__fish_safestr_using_subcommand undo" -l force -d 'Accept a backup that was made through another server\'s address'
complete -c safestr -n "__fish_safestr_using_subcommand undo" -l json -d 'Print the result as JSON'
complete -c safestr -n "__fish_safestr_using_subcommand undo" -l node-only -d 'Connect to this server only, not to its replicas or the rest of its cluster'
complete -c safestr -n "__fish_safestr_using_subcommand undo" -l insecure -d 'Accept any server certificate'
complete -c safestr -n "__fish_safestr_using_subcommand undo" -s h -l help -d 'Print help'
complete -c safestr -n "__fish_safestr_using_subcommand check" -s h -l help -d 'Print help'
complete -c safestr -n "__fish_safestr_using_subcommand diff" -l cacert -d 'Trust this CA or self-signed certificate instead of the system\'s CAs (PEM)' -r -F
complete -c safestr -n "__fish_safestr_using_subcommand diff" -l cert -d 'Show this client certificate (PEM)' -r -F
complete -c safestr -n "__fish_safestr_using_subcommand diff" -l key -d 'The private key of --cert (PEM)' -r -F
complete -c safestr -n "__fish_safestr_using_subcommand diff" -l timeout -d 'Fail if a server sends no reply for this long' -r
complete -c safestr -n "__fish_safestr_using_subcommand diff" -l node-only -d 'Connect to this server only, not to its replicas or the rest of its cluster'
complete -c safestr -n "__fish_safestr_using_subcommand diff" -l insecure -d 'Accept any server certificate'
complete -c safestr -n "__fish_safestr_using_subcommand diff" -s h -l help -d 'Print help'
complete -c safestr -n "__fish_safestr_using_subcommand apply" -l wait -d 'How long replicas may take to follow their primary' -r
complete -c safestr -n "__fish_safestr_using_subcommand apply" -l max-changes -d 'Refuse a sweep that would change more keys than this' -r
complete -c safestr -n "__fish_safestr_using_subcommand apply" -l cacert -d 'Trust this CA or self-signed certificate instead of the system\'s CAs (PEM)' -r -F
complete -c safestr -n "__fish_safestr_using_subcommand apply" -l cert -d 'Show this client certificate (PEM)' -r -F
complete -c safestr -n "__fish_safestr_using_subcommand apply" -l key -d 'The private key of --cert (PEM)' -r -F
complete -c safestr -n "__fish_safestr_using_subcommand apply" -l timeout -d 'Fail if a server sends no reply for this long' -r
complete -c safestr -n "__fish_safestr_using_subcommand apply" -l save -d 'Also save the rules on each node, in its policy-file or else its config file'
complete -c safestr -n "__fish_safestr_using_subcommand apply" -l allow-empty -d 'Accept a file with no rules, which removes them all'
complete -c safestr -n "__fish_safestr_using_subcommand apply" -l force -d 'Sweep even keys whose advice is keep, or that the preview cannot check'
complete -c safestr -n "__fish_safestr_using_subcommand apply" -l node-only -d 'Connect to this server only, not to its replicas or the rest of its cluster'
complete -c safestr -n "__fish_safestr_using_subcommand apply" -l insecure -d 'Accept any server certificate'
complete -c safestr -n "__fish_safestr_using_subcommand apply" -s h -l help -d 'Print help'
complete -c safestr -n "__fish_safestr_using_subcommand status" -l cacert -d 'Trust this CA or self-signed certificate instead of the system\'s CAs (PEM)' -r -F
complete -c safestr -n "__fish_safestr_using_subcommand status" -l cert -d 'Show this client certificate (PEM)' -r -F
complete -c safestr -n "__fish_safestr_using_subcommand status" -l key -d 'The private key of --cert (PEM)' -r -F
complete -c safestr -n "__fish_safestr_using_subcommand status" -l timeout -d 'Fail if a server sends no reply for this long' -r
complete -c safestr -n "__fish_safestr_using_subcommand status" -l json -d 'Print the report as JSON'
complete -c safestr -n "__fish_safestr_using_subcommand status" -l node-only -d 'Connect to this server only, not to its replicas or the rest of its cluster'
complete -c safestr -n "__fish_safestr_using_subcommand status" -l insecure -d 'Accept any server certificate'
complete -c safestr -n "__fish_safestr_using_subcommand status" -s h -l help -d 'Print help'
complete -c safestr -n "__fish_safestr_using_subcommand help; and not __fish_seen_subcommand_from audit sweep undo check diff apply status help" -f -a "audit" -d 'Report which keys have no TTL and where the memory is; needs no module, and only reads'
complete -c safestr -n "__fish_safestr_using_subcommand help; and not __fish_seen_subcommand_from audit sweep undo check diff apply status help" -f -a "sweep" -d 'Give TTLs to the keys that lack one, after a preview; needs no module'
complete -c safestr -n "__fish_safestr_using_subcommand help; and not __fish_seen_subcommand_from audit sweep undo check diff apply status help" -f -a "undo" -d 'Revert the TTLs that sweeps and rules gave, on every shard'
complete -c safestr -n "__fish_safestr_using_subcommand help; and not __fish_seen_subcommand_from audit sweep undo check diff apply status help" -f -a "check" -d 'Parse a file of rules, and report the line of the first error'
complete -c safestr -n "__fish_safestr_using_subcommand help; and not __fish_seen_subcommand_from audit sweep undo check diff apply status help" -f -a "diff" -d 'Show how each node\'s rules differ from a file'
complete -c safestr -n "__fish_safestr_using_subcommand help; and not __fish_seen_subcommand_from audit sweep undo check diff apply status help" -f -a "apply" -d 'Load a file of rules on every primary, and confirm it on every node'
complete -c safestr -n "__fish_safestr_using_subcommand help; and not __fish_seen_subcommand_from audit sweep undo check diff apply status help" -f -a "status" -d 'Show each node\'s state, and the rules\' counters and the violations of all nodes'
complete -c safestr -n "__fish_safestr_using_subcommand help; and not __fish_seen_subcommand_from audit sweep undo check diff apply status help" -f -a "help" -d 'Print this message or the help of the given subcommand(s)'
